"""A run depends on its spec and seed alone."""

import importlib.util
from pathlib import Path

import gymnasium
import pytest
from resumption import assert_resumption_changes_nothing, run_with_many_resumptions

import watchlearn
from helpers import SMALL
from watchlearn_server import jobs
from watchlearn_server.environments import override_task_factory
from watchlearn_server.environments.gym_adapter import GymnasiumTask
from watchlearn_server.jobs.local import FileResourceLoader

pytestmark = pytest.mark.system

ALGORITHMS = ["dqn", "bc", "sldrl"]
SPECS = {
    "paper": SMALL,
    "defaults": SMALL | {"env": "cartpole", "agents": ALGORITHMS, "sweep": {"replay_size": [333]}},
    "peers": SMALL | {"teachers": [{"kind": "peer", "count": 2, "noise": 0.1}, "compass"]},
    "episodes": SMALL
    | {"env": "cartpole", "steps": None, "episodes": 30, "eval": {"source": "training"}},
    "gymnasium": SMALL
    | {"env": "CartPole-v1", "target": 30, "eval": {"every": 500, "episodes": 2}},
    "trust": SMALL | {"env": "cartpole", "agents": ["trust"], "teachers": ["random", "expert"]},
    "population": SMALL | {"agents": {"trust": {"population": 3}}, "teachers": []},
    "lander": {
        "env": "LunarLander-v3",
        "steps": 1,
        "agents": ["dqn"],
        "eval": {"every": 1250, "episodes": 1},
    },
    "weights handover": SMALL
    | {
        "env": "cartpole",
        "teachers": ["peer"],
        "agents": {"bc": {"handover": "weights", "free_demos": True, "clone_updates": 20}},
    },
    "normalised": {
        "env": "ScaledCartPole-v0",
        "steps": 1,
        "agents": ["dqn"],
        "eval": {"episodes": 2},
    },
}


@pytest.mark.parametrize("name", SPECS)
def test_checkpoint_and_resume_change_nothing(name):
    if name == "lander" and importlib.util.find_spec("Box2D") is None:
        pytest.skip("LunarLander-v3 needs Box2D, which is not installed")
    keep = "weights" if name in ("trust", "normalised") else "full"
    spec = SPECS[name] | {"keep": keep, "steps": SPECS[name]["steps"] and 2500}
    assert_resumption_changes_nothing(spec)


class DictStateWrapper(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.visits = {}


def test_a_wrapper_whose_state_cannot_be_saved_is_never_checkpointed():
    spec = {"env": "CartPole-v1", "steps": 1000, "eval": {"every": 1000}, "agents": ["dqn"]}
    with override_task_factory(
        lambda env: GymnasiumTask(env, lambda: DictStateWrapper(gymnasium.make(env.id)))
    ):
        assert run_with_many_resumptions(spec)[2] == 0


@pytest.mark.parametrize("name", ["paper", "gymnasium"])
def test_in_process_and_service_agree_for_any_number_of_workers(name, client):
    one, two = (watchlearn.run(SPECS[name], workers=workers) for workers in (1, 2))
    remote = client.submit(SPECS[name]).wait()
    assert one.agents == two.agents == remote.agents
    assert one.comparisons == remote.comparisons
    first, second, _ = one.agents["dqn"].runs
    assert first.scores != second.scores


@pytest.mark.parametrize("name", ["defaults", "peers", "trust"])
def test_evaluation_does_not_disturb_training(name):
    frequent, infrequent = (
        watchlearn.run(SPECS[name] | {"eval": {"every": n}, "keep_at": "end"}) for n in (30, 750)
    )
    for agent in frequent.agents:
        assert (
            frequent.agents[agent].runs[2].scores[24::25] == infrequent.agents[agent].runs[2].scores
        )
        files = [Path(result.saved(agent, 2)).read_bytes() for result in (frequent, infrequent)]
        assert files[0] == files[1]


def test_a_seed_scores_the_same_beside_other_seeds_and_agents():
    alone = watchlearn.run(SMALL | {"seeds": [2], "agents": {"sldrl": {"preset": "paper"}}})
    assert alone.agents["sldrl"].runs == watchlearn.run(SMALL).agents["sldrl"].runs[2:]


def test_a_checkpoint_writes_only_the_pages_that_changed():
    spec = watchlearn.load_spec(
        {"env": "cartpole", "steps": 10**6, "eval": {"every": 10**6}, "agents": ["dqn"]}
    )
    shard = jobs.create_plan(*jobs.resolve(spec, FileResourceLoader())).open(0, {})
    next(can_checkpoint for can_checkpoint in shard.run_in_chunks() if shard.progress > 0.04)
    assert len(shard.create_checkpoint()) > 8
    next(shard.run_in_chunks())
    assert len(shard.create_checkpoint()) <= 3
