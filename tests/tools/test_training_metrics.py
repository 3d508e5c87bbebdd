"""Training metrics, the callback, TensorBoard logs, and how a result is displayed."""

import base64
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import watchlearn
from custom_envs import Counter
from helpers import SMALL, get_runs, run_cli
from watchlearn_server.analysis import live
from watchlearn_server.jobs import local_workers
from watchlearn_server.training import metrics

SPEC = {"env": "cartpole", "steps": 1000, "eval": {"every": 250}, "seeds": 2, "agents": ["dqn"]}


def read_scalars(directory):
    """By tag: the steps and the values."""
    events = EventAccumulator(str(directory)).Reload()
    return {
        tag: tuple(zip(*((each.step, each.value) for each in events.Scalars(tag)), strict=True))
        for tag in events.Tags()["scalars"]
    }


def test_dqns_metrics_have_their_known_values():
    """Every step pays 2, and truncation bootstraps, so Q is 2 / (1 - gamma) in every state."""
    settings = {"gamma": 0.5, "learning_starts": 600, "target_sync": 20, "max_hold": 1}
    settings |= {"epsilon_decay": 1000, "epsilon_end": 0, "learning_rate": 0.003}
    spec = {"steps": 3000, "eval": {"every": 500, "episodes": 1}, "agents": {"dqn": settings}}
    result = watchlearn.run(spec, env=lambda: gymnasium.wrappers.TimeLimit(Counter(2.0), 10))
    actual = result.agents["dqn"].runs[0].metrics
    assert (actual["episode_return"], actual["episode_length"]) == ([20] * 6, [10] * 6)
    assert actual["epsilon"] == pytest.approx([0.75, 0.25, 0, 0, 0, 0], abs=0.001)
    assert actual["td_loss"][0] is actual["q_value"][0] is None
    assert actual["q_value"][-1] == pytest.approx(4, abs=0.05)
    assert actual["td_loss"][-1] < 0.01 < actual["td_loss"][1]
    assert result.to_frame()["q_value"].iloc[-1] == actual["q_value"][-1]
    assert result.get_steps_per_second("dqn") == 3000 / result.cpu_seconds["dqn"][0]


def test_each_algorithm_reports_its_own_metrics():
    spec = {"env": "CartPole-v1", "steps": 300, "eval": {"every": 300, "episodes": 1}}
    ppo = watchlearn.run(spec | {"agents": {"ppo": {"rollout_steps": 256, "epochs": 1}}})
    actual = ppo.agents["ppo"].runs[0].get_metrics(0)
    assert actual["entropy"] == pytest.approx(np.log(2), abs=0.01)
    assert actual.keys() > {"policy_loss", "value_loss"}
    sac = watchlearn.run(spec | {"env": "Pendulum-v1", "agents": {"sac": {"hidden": [16]}}})
    actual = sac.agents["sac"].runs[0].get_metrics(0)
    expected_temperature = sac.spec.agents["sac"].initial_temperature
    assert actual["temperature"] == pytest.approx(expected_temperature, rel=0.1)
    assert actual.keys() > {"critic_loss", "actor_loss", "q_value", "entropy"}
    bc = watchlearn.run(SPEC | {"teachers": ["expert"], "agents": ["bc"]})
    assert 0 < bc.agents["bc"].runs[0].metrics["clone_loss"][0] < np.log(2)


def test_only_the_first_seeds_of_a_large_job_have_metrics(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_EVALUATION_POINTS", 8)
    runs = watchlearn.run(SPEC | {"seeds": [7, 3, 1]}).agents["dqn"].runs
    assert [bool(run.metrics) for run in runs] == [True, True, False]


def test_overviews_and_the_report_have_the_metrics():
    result = watchlearn.run(SPEC)
    runs = result.agents["dqn"].runs
    expected = np.mean([run.metrics["td_loss"] for run in runs], axis=0).tolist()
    shards = [live.encode({"dqn": run}) for run in runs] + [b'{"dqn": ["completed", [9.0]]}']
    partial = live.build_partial_overview(result.spec, "return", shards)
    for overview in partial, live.build_final_overview(result):
        assert overview.metrics["td_loss"]["dqn"].mean == expected
    page = watchlearn.save_report(result, "report")
    assert "One plot for each training metric" in page.read_text()
    assert "td_loss" in Path("report/scores.csv").read_text()


@pytest.mark.parametrize(
    "env", ["cartpole", pytest.param("CartPole-v1", marks=pytest.mark.long, id="processes")]
)
def test_a_callback_runs_in_this_process_and_stops_one_run(env):
    events, spec = [], SPEC | {"env": env}

    def stop_seed_1(event):
        events.append((event.seed, event.step, event.score, event.metrics["td_loss"], os.getpid()))
        if (event.seed, event.step) == (1, 500):
            event.stop()

    result = watchlearn.run(spec, on_evaluation=stop_seed_1, workers=2)
    first, second = runs = result.agents["dqn"].runs
    assert (second.status, second.steps) == ("stopped", [250, 500])
    assert first == watchlearn.run(spec, workers=1).agents["dqn"].runs[0]
    assert sorted(events) == [
        (run.seed, *values, os.getpid())
        for run in runs
        for values in zip(run.steps, run.scores, run.metrics["td_loss"], strict=True)
    ]
    assert watchlearn.load_policy(result.saved("dqn", 1)).description.steps <= 500
    with pytest.raises(watchlearn.JobFailed, match="ZeroDivisionError"):
        watchlearn.run(spec, on_evaluation=lambda event: 1 / 0, workers=2)


def test_a_callback_stops_cloning_without_an_environment():
    watchlearn.record(gymnasium.make("CartPole-v1"), lambda x: int(x[2] > 0), 200, file="log.npz")
    spec = {"teachers": [{"kind": "dataset", "path": "log.npz"}]}
    (run,) = watchlearn.run(spec, on_evaluation=lambda event: event.stop()).agents["bc"].runs
    assert (run.status, len(run.scores), list(run.metrics)) == ("stopped", 1, ["clone_loss"])


def test_tensorboard_reads_the_scores_and_the_metrics():
    result = watchlearn.run(SPEC, tensorboard="live")
    assert get_runs(result) == get_runs(watchlearn.run(SPEC))
    for directory in Path("live", result.job), watchlearn.save_tensorboard(result, "later"):
        for run in result.agents["dqn"].runs:
            scalars = read_scalars(directory / "agents" / "dqn" / str(run.seed))
            assert scalars["eval/score"] == (tuple(run.steps), pytest.approx(run.scores))
            assert scalars["train/td_loss"][1] == pytest.approx(run.metrics["td_loss"])
            assert scalars["train/steps_per_second"][1][-1] > 0


def test_the_cli_writes_the_logs_of_a_job_on_a_service(service):
    Path("spec.yaml").write_text("{env: cartpole, steps: 100, agents: [dqn]}")
    run_cli("run", "spec.yaml", "--json", "--tensorboard=logs", env=service.environment)
    (directory,) = Path("logs").glob("*/agents/dqn/0")
    assert len(read_scalars(directory)["eval/score"][0]) == 100


@pytest.mark.parametrize("option", [{"on_evaluation": print}, {"tensorboard": "logs"}])
def test_a_job_without_training_refuses_to_report_it(option, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(local_workers, "run_shards", interrupt)
    spec, message = {"kind": "bandit"}, "a job of kind bandit has no training"
    with pytest.raises(watchlearn.InvalidInput, match=message):
        watchlearn.run(spec, **option)
    with pytest.raises(KeyboardInterrupt):
        watchlearn.run(spec, out="out")
    with pytest.raises(watchlearn.InvalidInput, match=message):
        watchlearn.resume("out", **option)


def test_a_progress_callback_must_be_callable():
    with pytest.raises(watchlearn.InvalidInput, match="on_progress: should be a function"):
        watchlearn.run(SPEC, on_progress=True)


def test_a_result_has_a_short_repr_and_a_table_and_a_plot_in_a_notebook():
    result = watchlearn.run(SMALL | {"agents": {"<b>": {"algorithm": "dqn"}, "dqn": {}}})
    agent = result.agents["dqn"]
    assert str(agent.summary.final) in repr(result)
    assert max(len(repr(each)) for each in (result, agent, agent.runs[0])) < 700
    assert str(result) == repr(result)
    page = result._repr_html_()
    assert "<td>&lt;b&gt;</td>" in page
    (encoded,) = re.findall(r'svg\+xml;base64,(.*?)"', page)
    svg = ElementTree.fromstring(base64.b64decode(encoded))
    assert {"<b>", "dqn", "Steps", "1,500"} < set(svg.itertext())
    assert len(svg.findall("{*}polyline")) == 2
