from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest

import watchlearn
from helpers import get_runs
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.onnx_export import export_onnx

CARTPOLE = {"env": "cartpole", "steps": 4000, "seeds": 5, "eval": {"every": 200, "episodes": 5}}


def balance(observation):
    return int(
        observation[2] + 0.3 * observation[3] + 0.03 * observation[0] + 0.08 * observation[1] > 0
    )


def record_policy(policy, episodes):
    return watchlearn.record(gymnasium.make("CartPole-v1"), policy, episodes)


def test_with_no_teacher_it_is_dqn_and_it_is_the_default():
    alone = watchlearn.run(CARTPOLE).agents["trust"].runs
    dqn = get_runs(watchlearn.run(CARTPOLE | {"agents": ["dqn"]}))["dqn"]
    assert [run.scores for run in alone] == [run.scores for run in dqn]


def test_it_finds_the_good_teacher_among_bad_ones_and_reports_so(tmp_path):
    misleading = record_policy(lambda observation: 1 - balance(observation), 100)
    teachers = ["random", misleading, "expert", record_policy(lambda _: 0, 100)]
    result = watchlearn.run(CARTPOLE | {"teachers": teachers, "target": 475})
    for run in result.agents["trust"].runs:
        assert run.steps_to_target <= 1600
        assert max(run.trust, key=lambda label: run.trust[label][-1]) == "2: expert"
        assert max(trust[-1] for label, trust in run.trust.items() if "expert" not in label) < 0.5
    assert "2: expert" in watchlearn.save_report(result, tmp_path).read_text()
    assert (tmp_path / "trust.png").exists()


def test_a_bad_teacher_costs_few_steps():
    result = watchlearn.run(CARTPOLE | {"teachers": [record_policy(lambda s: 1 - balance(s), 500)]})
    for run in result.agents["trust"].runs:
        assert 0 < sum(run.activity["copied"]) < 100


def test_it_ends_above_a_mediocre_teacher():
    teacher = record_policy(lambda observation: int(observation[2] > 0), 100)
    result = watchlearn.run(CARTPOLE | {"steps": 10_000, "teachers": [teacher]})
    assert result.agents["trust"].summary.final.value > 2 * np.mean(teacher.returns)


def test_a_half_random_teacher_with_a_simple_rule_is_learned_within_a_hundred_steps():
    teacher = {"kind": "dataset", "path": record_policy(balance, 10).path, "noise": 0.5}
    spec = {"steps": 100, "seeds": 20, "target": 475, "eval": {"every": 10, "episodes": 5}}
    result = watchlearn.run(CARTPOLE | spec | {"teachers": [teacher]})
    assert result.agents["trust"].summary.target.reached >= 15


def swing_up(observation):
    cosine, sine, speed = observation
    energy = speed**2 / 2 + 15 * (cosine - 1)
    push = -10 * np.arctan2(sine, cosine) - 2 * speed if cosine > 0.85 else -10 * energy * speed
    return np.float32([2 * np.sign(push) if abs(push) > 0.7 else 0])


@pytest.mark.long
def test_a_half_random_teacher_with_an_intricate_rule_is_learned():
    """A clone that is regularised against the noise scores about -1,000 here."""
    recording = watchlearn.record(gymnasium.make("Pendulum-v1"), swing_up, 25, bins=3)
    result = watchlearn.run(
        {
            "env": {"id": "Pendulum-v1", "options": {"bins": 3}},
            "steps": 5000,
            "seeds": 9,
            "eval": {"every": 5000, "episodes": 10},
            "teachers": [{"kind": "dataset", "path": recording.path, "noise": 0.5}],
        }
    )
    assert np.median([run.scores[-1] for run in result.agents["trust"].runs]) > -500


def test_the_clone_that_leads_is_saved_exported_and_trained_further():
    result = watchlearn.run({"env": "foraging", "steps": 150, "teachers": ["random", "expert"]})
    file, best = result.saved("trust", 0), 9
    evaluation = watchlearn.run({"kind": "evaluate", "agent": file, "record": True})
    assert (evaluation.score.value, evaluation.copying) == (best, True)
    model = onnxruntime.InferenceSession(export_onnx(SavedAgent.parse(Path(file).read_bytes())))
    observations = np.float32(evaluation.episodes[0].observations[:-1])
    assert (
        model.run(["action"], {"observation": observations})[0].tolist()
        == evaluation.episodes[0].actions
    )
    further = watchlearn.run(
        {"env": "foraging", "steps": 300, "agents": {"a": {"start_from": file}}}
    )
    assert set(further.agents["a"].runs[0].scores) == {best}


def test_a_linear_clone_that_leads_is_saved_and_exported():
    actions, teacher = np.arange(100) % 2, Path("separable.npz")
    np.savez(teacher, observations=np.outer(actions - 0.5, [0, 0, 0.1, 0]), actions=actions)
    result = watchlearn.run(
        CARTPOLE | {"steps": 10, "seeds": 1, "eval": {"every": 10}, "teachers": [teacher]}
    )
    file = result.saved("trust", 0)
    saved = SavedAgent.parse(Path(file).read_bytes())
    assert len(saved.load_policy().network.architecture.layers) == 1
    evaluation = watchlearn.run({"kind": "evaluate", "agent": file, "record": True, "episodes": 1})
    assert evaluation.copying
    observations = np.float32(evaluation.episodes[0].observations[:-1])
    (actions,) = onnxruntime.InferenceSession(export_onnx(saved)).run(
        ["action"], {"observation": observations}
    )
    assert actions.tolist() == evaluation.episodes[0].actions


def test_one_short_demonstration_is_enough():
    result = watchlearn.run(
        {
            "env": "foraging",
            "steps": 40,
            "seeds": [0, 3, 6],
            "target": "optimal",
            "teachers": [{"kind": "expert", "steps": 9}],
        }
    )
    assert result.agents["trust"].summary.target.reached == 3


def test_a_population_scores_every_member():
    spec = CARTPOLE | {"seeds": 1, "agents": {"trust": {"population": 3}}}
    (run,) = watchlearn.run(spec).agents["trust"].runs
    assert list(run.trust) == ["peer 1", "peer 2"]
    assert np.mean(run.members, axis=1) == pytest.approx(run.scores)
    assert len(set(run.members[-1])) > 1
    assert run.total_steps < sum(run.activity["watched"]) <= 2 * run.total_steps
