import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import stats

import watchlearn
from helpers import run_cli
from watchlearn.models.results import RESULT
from watchlearn_server.bandits import estimators, sampling
from watchlearn_server.bandits.estimators import Estimator, TrainingConfig, estimate_naive_counts
from watchlearn_server.bandits.simulation import PullHistory, compute_measures, simulate_game
from watchlearn_server.bandits.solvers import create_solver
from watchlearn_server.jit import Generator, bind

DESIGN = {
    "arms": 4,
    "pulls": 10,
    "blocks": ["watch-play", "play-watch-watch-play"],
    "teachers": {"new": 0, "old": 60},
}


@pytest.mark.parametrize(
    ("a", "b"), [(1, 1), (2, 1), (1, 3), (7.5, 1), (1, 1.2), (2, 2), (1.01, 30), (40.5, 12)]
)
def test_sample_beta_matches_the_beta_distribution(a, b):
    sample = bind(sampling.sample_beta, float(a), float(b), Generator.from_labels(0))
    assert stats.kstest([sample() for _ in range(20_000)], stats.beta(a, b).cdf).pvalue > 0.001


def get_probabilities(solver, own_counts, social_counts=None):
    own_counts, out = np.array(own_counts, float), np.zeros(len(own_counts))
    create_solver(solver, len(own_counts)).compute_probabilities(
        own_counts, np.array(social_counts or 0 * own_counts, float), out
    )
    return out


def test_thompson_selection_probabilities():
    # P(Beta(2, 1) > Beta(1, 2)) is 5/6, and social counts are added to own counts.
    assert get_probabilities("thompson", [[1, 0], [0, 0]], [[0, 0], [0, 1]]) == approx(
        [5 / 6, 1 / 6], abs=1e-3
    )
    counts = np.array([[60, 40], [5.5, 3], [0, 0], [0, 9]])
    selected_arms = np.random.default_rng(0).beta(*(1 + counts).T, (200_000, 4)).argmax(axis=1)
    assert get_probabilities("thompson", counts) == approx(
        np.bincount(selected_arms) / len(selected_arms), abs=0.004
    )


def test_ucb_selection_probabilities():
    assert get_probabilities("ucb", [[2, 0], [0, 1], [0, 1]]).tolist() == [
        0,
        0.5,
        0.5,
    ]  # Warm-up pass 2.
    assert get_probabilities("ucb", [[0, 0]] * 2, [[9, 0], [0, 0]]).tolist() == [
        0,
        1,
    ]  # Untried arm.
    # ln 20 is 3. So 0.75 + 0.17 beats 0.5 + 0.35, but 0.75 + 0.61 loses to 0.5 + 1.22.
    assert get_probabilities("ucb", [[12, 4], [2, 2]]).tolist() == [1, 0]
    assert get_probabilities("ucb1", [[12, 4], [2, 2]]).tolist() == [0, 1]


def test_measures_and_the_naive_estimator():
    history = PullHistory(np.array([[0, 0, 2, 2]]), np.array([[1, 0, 1, 1]]))
    assert {k: v[0] for k, v in compute_measures(history, 3).items()} == {
        "reward": 3,
        "position_variance": 1,
        "entropy_bits": 1,
    }
    assert estimate_naive_counts(history, 3).tolist() == [[[1, 1], [0, 0], [2, 0]]]
    assert estimate_naive_counts(history.without_rewards(), 3).tolist() == [
        [[2, 0], [0, 0], [2, 0]]
    ]


def test_simulate_game_updates_own_counts():
    own_counts, zero_counts = np.zeros((2, 1, 2, 2))
    history = simulate_game(
        "thompson", np.array([[0.0, 1.0]]), own_counts, zero_counts, 50, Generator.from_labels(0)
    )
    assert (history.rewards == history.arms).all()
    assert (own_counts == history.count_outcomes(2)).all()
    assert history.rewards.sum() > 40


@pytest.mark.long
def test_reproduction_agrees_with_human_data():
    result = RESULT.validate_json(run_cli("reproduce", "bandits", "--json", "--out=out").stdout)
    models = {model.name: model for model in result.models}
    assert models["thompson naive"].humans["reward"].r < 0.8
    for name in "thompson choice-only", "thompson choice-reward":
        agreement = models[name].humans["reward"]
        assert (agreement.r >= 0.94, agreement.rmse <= 1.2, len(models[name].cells)) == (
            True,
            True,
            10,
        )
        reward = {(c.block, c.teacher, c.game): c.reward for c in models[name].cells}
        for block, game in ("play-watch-play", "play2"), ("watch-play-play", "play1"):
            assert reward[block, "expert", game] > reward[block, "novice", game] + 1
    assert "ours (the paper&#39;s)" in Path("out/report.html").read_text()
    assert Path("out/paper.png").exists()


def test_hidden_reward_design_matches_in_process_and_remotely(client, monkeypatch):
    spec = {
        "kind": "bandit",
        "design": DESIGN | {"rewards_seen": False},
        "solvers": ["thompson"],
        "runs": 3000,
    }
    job = client.submit(spec)
    remote = job.wait()
    assert job.save_report("report").exists()
    monkeypatch.setattr(estimators, "_train_network", None)  # The service has cached the network.
    result = watchlearn.run(spec)
    assert (result.models, result.spec.network) == (remote.models, "equivariant")
    first_game_rewards = {
        (m.estimator, c.teacher): c.reward
        for m in result.models
        for c in m.cells
        if c.block == "watch-play"
    }
    assert {name for name, _ in first_game_rewards} == {
        "no-watching",
        "naive",
        "choice-only",
        "true-counts",
    }
    assert (
        first_game_rewards["no-watching", "old"] + 1
        < first_game_rewards["choice-only", "old"]
        < first_game_rewards["true-counts", "old"] + 0.2
    )
    assert first_game_rewards["choice-only", "new"] < first_game_rewards["choice-only", "old"]
    assert json.loads(result.model_dump_json())["models"][0]["humans"] == {}


def test_estimator_is_permutation_equivariant():
    design = watchlearn.load_spec({"kind": "bandit", "design": DESIGN}).design
    estimator = Estimator("choice-only", TrainingConfig.from_design(design, network="equivariant"))
    list(estimator.prepare())
    arms, permutation = np.array([[0, 1, 1, 3, 1, 1, 1, 1, 1, 1]]), np.array([2, 0, 3, 1])
    counts = estimator.estimate(PullHistory(arms, 0 * arms))
    assert estimator.estimate(PullHistory(permutation[arms], 0 * arms))[:, permutation] == approx(
        counts, abs=1e-3
    )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"design": {"arms": 1}}, "2 to 100 arms"),
        ({"design": {"blocks": ["watch"]}}, "needs a play game"),
        ({"design": {"rewards_seen": False}, "estimators": ["choice-reward"]}, "hides them"),
    ],
)
def test_invalid_design_is_rejected(overrides, expected_message):
    with pytest.raises(watchlearn.InvalidInput, match=expected_message):
        watchlearn.run({"kind": "bandit"} | overrides)
