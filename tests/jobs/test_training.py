from pathlib import Path

import numpy as np
import pytest

import watchlearn
from helpers import SMALL
from watchlearn_server import jobs
from watchlearn_server.environments import create_task
from watchlearn_server.jobs.local import FileResourceLoader
from watchlearn_server.serialization import arrays as array_files
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.training.teachers import RECORDERS, RecordingContext

CARTPOLE = {"agents": ["dqn"], "keep_at": "end", "env": "cartpole", "steps": 1000, "seeds": 2}


def load_saved_agent(result, name="dqn", seed=0):
    return SavedAgent.parse(Path(result.saved(name, seed)).read_bytes())


def get_parameters(agent):
    return agent.load_policy().network.parameters.values


def resolve(spec):
    return jobs.resolve(watchlearn.load_spec(spec), FileResourceLoader())


def test_a_diverged_run_is_reported_and_counted():
    agents = {"dqn": {}, "divergent": {"learning_rate": 1e30}}
    result = watchlearn.run(CARTPOLE | {"agents": agents, "eval": {"every": 50}})
    divergent = result.agents["divergent"]
    assert [(run.status, run.steps) for run in divergent.runs] == [("diverged", [50])] * 2
    assert divergent.summary.diverged == 2
    assert divergent.summary.final.value == min(row["score"] for row in result.rows())
    assert "null" not in "".join(run.model_dump_json(include={"scores"}) for run in divergent.runs)
    assert result.tables()[0].rows[1][-1] == "2 of 2"


def test_stop_at_target():
    result = watchlearn.run(SMALL | {"agents": ["bc"], "stop_at_target": True})
    for run, optimal in zip(result.agents["bc"].runs, [9, 10, 11], strict=True):
        assert (run.status, run.scores[-1]) == ("stopped", optimal)
        assert run.steps_to_target == run.total_steps < 1500


def test_the_last_checkpoint_is_at_the_budget():
    result = watchlearn.run(CARTPOLE | {"eval": {"every": 400}})
    frame = result.to_frame()
    assert frame[["seed", "step"]].values.tolist() == [
        [s, n] for s in (0, 1) for n in (400, 800, 1000)
    ]


@pytest.mark.parametrize(("keep", "replay_rows"), [("weights", 300), ("full", 1300)])
def test_training_continues_from_each_seeds_own_agent(keep, replay_rows):
    agents = {"x": {"algorithm": "sldrl", "hidden": [8], "n_step": 1, "learn_imitate": True}}
    first = watchlearn.run(CARTPOLE | {"agents": agents, "teachers": ["expert"], "keep": keep})
    more = {"more": {"start_from": f"{first.job}/x", "learning_rate": 1e-9, "replay_size": 5000}}
    second = watchlearn.run(CARTPOLE | {"steps": 300, "agents": more, "keep": "full"})
    for seed in 0, 1:
        before, after = load_saved_agent(first, "x", seed), load_saved_agent(second, "more", seed)
        assert (after.description.steps, after.description.settings.algorithm) == (1300, "sldrl")
        np.testing.assert_allclose(get_parameters(after), get_parameters(before), atol=1e-5)
        assert after.arrays["base.learner.replay.rows_written"] == replay_rows


def test_seeds_that_start_from_one_agent_still_differ():
    first = watchlearn.run(SMALL | {"seeds": 1, "agents": ["dqn"]})
    agents = {"dqn": {"start_from": first.saved("dqn", 0)}}
    second = watchlearn.run(SMALL | {"seeds": [0, 3], "agents": agents})  # Both have target 1.
    assert (
        get_parameters(load_saved_agent(second)) != get_parameters(load_saved_agent(second, seed=3))
    ).any()


def test_a_saved_agent_must_be_compatible():
    origin = watchlearn.run(CARTPOLE).saved("dqn", 0)
    with pytest.raises(watchlearn.InvalidInput, match=r"hidden: the saved agent has \[64, 64\]"):
        watchlearn.run(CARTPOLE | {"agents": {"a": {"start_from": origin, "hidden": [3]}}})
    with pytest.raises(watchlearn.InvalidInput, match="has 4 inputs and 2 actions"):
        watchlearn.run({"kind": "evaluate", "agent": origin, "env": "foraging"})


def test_evaluate_simulates_and_records():
    trained = watchlearn.run(SMALL | {"agents": ["bc"]})
    result = watchlearn.run({"kind": "evaluate", "agent": trained.saved("bc", 2), "record": True})
    (episode,) = result.episodes
    assert (result.metric, result.score.value, episode.rewards) == (
        "path_length",
        11,
        [0] * 10 + [100],
    )
    assert (episode.observations[0], episode.observations[11], len(episode.actions)) == (
        [-1, -1],
        [1, 1],
        11,
    )


def test_evaluate_runs_new_episodes_across_shards():
    agent = watchlearn.run(CARTPOLE).saved("dqn", 0)
    result = watchlearn.run(
        {"kind": "evaluate", "agent": agent, "episodes": 70, "seeds": 2, "record": True}
    )
    assert len({tuple(episode.observations[0]) for episode in result.episodes}) == 140


def test_saved_agents_are_never_overwritten(tmp_path):
    first, second = (watchlearn.run(CARTPOLE | {"steps": n}, out=tmp_path) for n in (100, 200))
    assert [
        load_saved_agent(first).description.steps,
        load_saved_agent(second).description.steps,
    ] == [100, 200]


def rename_array(arrays, name):
    return {f"{key}_renamed" if key == name else key: array for key, array in arrays.items()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda arrays: b"\x80\x04pickle", "not a watchlearn file"),
        (lambda arrays: array_files.encode_arrays({}), "does not describe"),
        (
            lambda arrays: array_files.encode_arrays(
                arrays | {"base.learner.online.parameters": np.zeros(3)}
            ),
            "does not match",
        ),
        (
            lambda arrays: array_files.encode_arrays(rename_array(arrays, "memory.actions")),
            "is missing",
        ),
        (lambda arrays: array_files.encode_arrays(arrays | {"extra": np.zeros(1)}), "is unknown"),
        (
            lambda arrays: array_files.encode_arrays(
                arrays | {"memory.actions": arrays["memory.actions"] + 99}
            ),
            "out of range",
        ),
    ],
)
def test_a_damaged_file_is_refused(damage, message):
    result = watchlearn.run(CARTPOLE | {"steps": 100, "agents": ["sldrl"], "teachers": ["expert"]})
    Path("bad").write_bytes(
        damage(array_files.decode_arrays(Path(result.saved("sldrl", 0)).read_bytes()))
    )
    with pytest.raises(watchlearn.InvalidInput, match=message):
        watchlearn.run({"kind": "evaluate", "agent": "bad"})


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(array_files, "FORMAT_VERSION", array_files.FORMAT_VERSION + 1)
        file = array_files.encode_arrays({})
    with pytest.raises(watchlearn.InvalidInput, match="upgrade watchlearn"):
        array_files.decode_arrays(file)


def record_teacher(teacher):
    spec, inputs = resolve(
        SMALL | {"teachers": [teacher], "agents": {"sldrl": {"preset": "paper"}}}
    )
    task, agent = create_task(spec.env), spec.agents["sldrl"]
    (teacher,) = agent.teachers
    return task, RECORDERS[teacher.kind](teacher, RecordingContext(task, 0, 0, agent, inputs))


def test_teachers_differ_in_skill_as_they_should():
    clone = watchlearn.run(SMALL | {"agents": ["bc"]}).saved("bc", 0)
    teachers = "expert", {"kind": "agent", "id": clone}, "experienced", "random"
    expert, agent, experienced, random = (len(set(record_teacher(t)[1].episodes)) for t in teachers)
    assert expert == agent > experienced > 1.5 * random


def test_compass_walks_are_straight():
    task, demonstrations = record_teacher("compass")
    walks = demonstrations.actions.reshape(-1, 5)
    assert (walks == walks[:, :1]).all()
    assert set(walks[:, 0]) == set(range(8))
    for observations, actions in zip(
        demonstrations.observations.reshape(-1, 5, 2)[:50], walks, strict=False
    ):
        cells = [task.get_cell(each) for each in observations]
        assert task.trace_path(cells[0], actions[:4]) == cells


@pytest.mark.parametrize("teacher", [{"kind": "expert", "noise": 0.2}, "peer"])
def test_bc_gets_exactly_what_sldrl_saw(teacher):
    shard = jobs.create_plan(*resolve(SMALL | {"teachers": [teacher]})).open(1, {})
    list(shard.run_in_chunks())
    sldrl, bc = (session.trainer.runner.agent for session in shard._sessions.values())
    watched = sldrl.watch_log.get_demonstrations()
    assert len(set(watched.episodes)) == sldrl.get_counters().activity["imitate"] > 10
    assert bc.get_counters().activity["watched"] == len(watched.actions)
    assert (bc.demonstrations.observations == watched.observations).all()
    assert (bc.demonstrations.actions == watched.actions).all()
