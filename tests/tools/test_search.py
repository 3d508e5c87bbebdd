"""`search` jobs."""

from pathlib import Path

import pytest

import watchlearn
from helpers import ROOT
from watchlearn.models.results import RESULT
from watchlearn.models.specs import Range, SearchSpec, TrainSpec
from watchlearn.output_directory import OUTPUT_NAMES
from watchlearn_server import jobs
from watchlearn_server.analysis import live
from watchlearn_server.analysis.report import render_report
from watchlearn_server.jobs.local import FileResourceLoader
from watchlearn_server.training import session

pytestmark = pytest.mark.system

SPEC = {
    "kind": "search",
    "env": "cartpole",
    "steps": 1500,
    "eval": {"every": 250, "episodes": 3},
    "agents": {"dqn": {"epsilon_decay": 500}},
    "ranges": {
        "learning_rate": {"low": 1e-7, "high": 1e-2, "log": True},
        "n_step": {"low": 1, "high": 8},
        "hidden": [[16], [32, 32]],
    },
    "seeds": [0, 2],
    "trials": 18,
    "final_seeds": 3,
}


def get_outcome(result):
    return result.trials, result.best, result.score, [a.runs for a in result.final.agents.values()]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return watchlearn.run(SPEC, out=tmp_path_factory.mktemp("search"))


def test_the_winner_is_the_best_trial_and_is_scored_on_new_seeds(result):
    completed = [trial for trial in result.trials if trial.state == "completed"]
    assert [trial.number for trial in result.trials] == list(range(18))
    assert {trial.study for trial in result.trials} == {0, 1}
    assert {trial.state for trial in result.trials} == {"completed", "pruned"}
    assert result.best == max(completed, key=lambda trial: trial.value)
    assert all(type(trial.settings["n_step"]) is int for trial in result.trials)

    fields = {name: SPEC[name] for name in ("env", "steps", "eval")}
    fields["agents"] = {"dqn": SPEC["agents"]["dqn"] | result.best.settings}
    in_search = watchlearn.run(fields | {"seeds": [0, 2]})
    on_new_seeds = watchlearn.run(fields | {"seeds": [1, 3, 4]})
    assert result.best.value == pytest.approx(in_search.agents["dqn"].summary.overall.value)
    assert result.score == on_new_seeds.agents["dqn"].summary.overall
    assert Path(result.saved(3)).read_bytes() == Path(on_new_seeds.saved("dqn", 3)).read_bytes()


def test_a_search_resumes_from_any_checkpoint(result, monkeypatch):
    monkeypatch.setattr(session, "YIELD_SECONDS", 0.002)
    plan = jobs.create_plan(*jobs.resolve(watchlearn.load_spec(SPEC), FileResourceLoader()))
    outputs, resume_count = [], 0
    for index in range(plan.shards):
        pages, shard = {}, plan.open(index, {})
        while any(is_ready and i >= 12 for i, is_ready in enumerate(shard.run_in_chunks())):
            pages |= shard.create_checkpoint()
            resume_count += 1
            if resume_count % 3:  # Otherwise it continues, as a worker does with its own shard.
                shard = plan.open(index, pages)
        outputs.append(shard.get_output())
    assert resume_count > 6
    assert get_outcome(plan.summarize([output.data for output in outputs])) == get_outcome(result)
    files = {agent.description.seed: agent.file for agent in outputs[result.best.study].agents}
    assert files == {seed: Path(result.saved(seed)).read_bytes() for seed in (1, 3, 4)}


def test_a_service_gives_the_same_result(result, client):
    served = client.submit(SPEC).wait()
    assert get_outcome(served) == get_outcome(result)
    assert client.agents.get(served.saved()).info.settings.n_step == result.best.settings["n_step"]


def test_every_field_is_documented():
    text = (ROOT / "docs/search.md").read_text()
    fields = SearchSpec.model_fields.keys() - TrainSpec.model_fields.keys()
    assert [name for name in [*fields, *Range.model_fields] if f"`{name}`" not in text] == []


def test_the_result_is_stored_displayed_and_reported(result):
    assert RESULT.validate_json(result.model_dump_json()) == result
    assert result.best.format_settings() in repr(result)
    assert live.build_final_overview(result).curves.keys() == result.final.agents.keys()
    files = render_report(result)
    assert {"search.csv", "search.svg", "curves.svg"} < files.keys() <= OUTPUT_NAMES
    Path("spec.yaml").write_bytes(files["spec.yaml"])
    assert jobs.resolve(watchlearn.load_spec("spec.yaml"), FileResourceLoader())[0] == result.spec


def test_the_lowest_path_length_wins_and_a_diverged_trial_fails():
    spec = {"kind": "search", "env": "foraging", "steps": 3000, "agents": ["dqn"], "trials": 8}
    spec |= {"ranges": {"learning_rate": [1e30, 1e-9, 0.003]}, "prune": False, "final_seeds": 1}
    result = watchlearn.run(spec | {"studies": 4})
    states = {trial.settings["learning_rate"]: trial.state for trial in result.trials}
    assert states == {1e30: "failed", 1e-9: "completed", 0.003: "completed"}
    values = {trial.value for trial in result.trials if trial.value}
    assert result.best.value == min(values) < max(values)
    with pytest.raises(watchlearn.JobFailed, match="none of the 2 trials completed"):
        watchlearn.run(spec | {"ranges": {"learning_rate": [1e30]}, "trials": 2})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ranges": {"learning_rat": [1]}}, "ranges.learning_rat: .* did you mean learning_rate"),
        ({"ranges": {"tau": [0.1]}}, "ranges.tau: dqn has no such setting"),
        ({"ranges": {"algorithm": ["ppo"]}}, "ranges.algorithm: "),
        ({"ranges": {"gamma": {"low": 0.9, "high": 0.5}}}, "ranges.gamma: low should be below"),
        ({"ranges": {"gamma": {"low": 0, "high": 1, "log": True}}}, "ranges.gamma: with `log`"),
        ({"ranges": {"gamma": {"low": 0.9, "high": 1.5}}}, "ranges.gamma: the value 1.5"),
        ({"ranges": {"gamma": {"low": 0.9}}}, "ranges.gamma.high: "),
        ({"ranges": {"gamma": []}}, "ranges.gamma: "),
        ({"ranges": {"n_step": {"low": 1.5, "high": 3}}}, "ranges.n_step: the value 1.5"),
        ({"ranges": {"hidden": [[8], "wide"]}}, "ranges.hidden: the value 'wide'"),
        ({"ranges": {"background": {"low": 0, "high": 1}}}, "ranges.background: .* not a number"),
        ({"ranges": {"replay_size": [10**9]}}, "ranges.replay_size: .* GiB"),
        ({"agents": ["dqn", "ppo"]}, "takes one of `agents`"),
        ({"sweep": {"gamma": [0.9]}}, "no `sweep`"),
        ({"studies": 19}, "`studies` should be at most"),
    ],
)
def test_a_bad_search_is_refused_by_name(changes, message):
    with pytest.raises(watchlearn.InvalidInput, match=message):
        watchlearn.run(SPEC | changes)
