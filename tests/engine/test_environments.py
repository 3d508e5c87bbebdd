import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import watchlearn
from watchlearn.models.specs import EnvSpec
from watchlearn_server.agents.env_states import Decision
from watchlearn_server.environments import create_task
from watchlearn_server.training.loop import LoopState
from watchlearn_server.training.teachers import ExpertSource, ScriptedActor, record_steps


def get_task(name, **options):
    return create_task(EnvSpec(id=name, options=options))


@pytest.mark.parametrize("name", ["watchlearn/Foraging-v0", "watchlearn/CartPole-v0"])
def test_gymnasium_accepts_the_built_in_environments(name):
    env = gymnasium.make(name).unwrapped
    check_env(env)
    assert env.reset(seed=0)[0] in env.observation_space


def test_cartpole_has_gymnasiums_physics():
    env, reference_env = gymnasium.make("watchlearn/CartPole-v0"), gymnasium.make("CartPole-v1")
    rng = np.random.default_rng(0)
    for episode in range(20):
        reference_env.reset()
        reference_env.unwrapped.state, terminated = env.reset(seed=episode)[0].astype(float), False
        while not terminated:
            action = rng.integers(2)
            (observation, *outcome), (expected_observation, *expected) = (
                env.step(action),
                reference_env.step(action),
            )
            np.testing.assert_allclose(observation, expected_observation, atol=1e-4)
            assert outcome == expected
            terminated = outcome[1]


@pytest.mark.parametrize(
    ("name", "seed", "length"),
    [
        ("foraging", 0, 9),
        ("foraging", 1, 10),
        ("foraging", 2, 11),
        ("foraging", 3, 9),
        ("cartpole", 0, 500),
    ],
)
def test_the_expert_is_optimal(name, seed, length):
    spaces, env = get_task(name).spaces, get_task(name).create_expert_env(seed)
    expert = ScriptedActor(ExpertSource(env), Decision())
    demonstrations = record_steps(expert, env, LoopState(seed=seed), spaces, 100 * length)
    assert np.bincount(demonstrations.episodes).tolist() == [length] * 100
    assert get_task(name).get_optimal_score(seed) == length


def test_walls_and_borders_stop_the_forager_and_corners_can_be_cut():
    grid = get_task("foraging", map=["S#.", "#.1"])
    north, east, south_east = 0, 2, 3
    assert grid.trace_path((0, 0), [north, east, south_east]) == [(0, 0), (0, 0), (0, 0), (1, 1)]
    env = grid.make(0)
    env.reset(0, 0)
    assert env.observation.tolist() == [-1, -1]
    assert [env.step(np.array([action])) for action in (south_east, east)] == [
        (0, False, False),
        (100, True, False),
    ]
    assert env.observation.tolist() == [1, 1]


def test_matlabs_cartpole_starts_at_rest_and_charges_for_falling():
    env = gymnasium.make("watchlearn/CartPole-v0", variant="matlab")
    assert (env.reset(seed=0)[0] != 0).tolist() == [False, False, True, False]
    rewards = [env.step(1)[1] for _ in range(12)]
    assert (rewards[0], rewards[-1]) == (1, -5)


@pytest.mark.parametrize(
    ("fault", "message"), [("raise", "(?s)Traceback.*on fire"), ("nan", "not finite")]
)
def test_a_faulty_environment_fails_the_job_with_the_reason(fault, message):
    with pytest.raises(watchlearn.JobFailed, match=message):
        watchlearn.run({"env": {"id": "Match-v0", "options": {"fault": fault}}, "steps": 10})


def test_discrete_observations_and_action_masks_from_info():
    spec = {"env": next(i for i in gymnasium.registry if i.startswith("Taxi")), "steps": 300}
    result = watchlearn.run(spec | {"eval": {"every": 300, "episodes": 3}})
    assert result.agents["trust"].runs[0].scores[0] >= -200  # A masked action would cost 10.
