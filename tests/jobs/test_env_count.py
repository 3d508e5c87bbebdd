"""Several environments for one run."""

import itertools
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import watchlearn
from watchlearn.models.spaces import BoxActions
from watchlearn.models.specs import EnvSpec
from watchlearn_server import jobs
from watchlearn_server.agents.env_states import Decision
from watchlearn_server.environments import create_task
from watchlearn_server.environments.action_scaling import ActionScaler
from watchlearn_server.environments.base import BatchOptions
from watchlearn_server.environments.gym_replay import ReplayableBatch
from watchlearn_server.environments.gym_vector import VectorBatch
from watchlearn_server.jit import bind, jit_struct
from watchlearn_server.jobs.local import FileResourceLoader
from watchlearn_server.serialization.checkpoints import capture_state, restore_state
from watchlearn_server.training import session
from watchlearn_server.training.loop import UNLIMITED, LoopState
from watchlearn_server.training.runner import EnvRunner

pytestmark = pytest.mark.system

TIME_LIMIT = 6
EPISODE_ID, STEP_INDEX, LAST_ACTION = range(3)


class CounterEnv(gymnasium.Env):
    """Observes a random episode id, the step's index and the last action. The reward is 2."""

    observation_space = gymnasium.spaces.Box(0, 1e9, (3,), np.float64)
    action_space = gymnasium.spaces.Box(0, 8, (1,))
    offset = 0  # A test changes it to make a replay diverge.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = np.array([self.np_random.integers(10**8) + self.offset, 0.0, 0.0])
        return self.observation.copy(), {}

    def step(self, action):
        self.observation[STEP_INDEX] += 1
        self.observation[LAST_ACTION] = action[0]
        return self.observation.copy(), 2.0, self.np_random.random() < 0.15, False, {}


def create_counter_vector(num_envs, max_episode_steps, mode=AutoresetMode.NEXT_STEP):
    factories = [lambda: wrappers.TimeLimit(CounterEnv(), max_episode_steps)] * num_envs
    return SyncVectorEnv(factories, autoreset_mode=mode)


class AlternatingMask(gymnasium.Wrapper):
    """Forbids one action on every third step. Its counter runs on across episodes."""

    def __init__(self, env):
        super().__init__(env)
        self.step_count = 0

    def action_masks(self):
        return [self.step_count % 6 != 0, self.step_count % 6 != 3]

    def step(self, action):
        assert self.action_masks()[action]
        self.step_count += 1
        return super().step(action)


def create_wrapped_cartpole():
    return AlternatingMask(wrappers.NormalizeReward(gymnasium.make("CartPole-v1")))


def register_counter(name, entry_point=CounterEnv, **options):
    gymnasium.register(name, entry_point, max_episode_steps=TIME_LIMIT, **options)


register_counter("BatchCounter-v0")
register_counter("BatchVectorCounter-v0", vector_entry_point=create_counter_vector)
register_counter(
    "BatchScaledCounter-v0",
    lambda: wrappers.TransformReward(CounterEnv(), lambda reward: reward / 4),
    vector_entry_point=create_counter_vector,
)
register_counter(
    "BatchSameStepCounter-v0",
    vector_entry_point=lambda **options: create_counter_vector(
        **options, mode=AutoresetMode.SAME_STEP
    ),
)
gymnasium.register("BatchWrappedCartPole-v0", create_wrapped_cartpole)
COUNTER_IDS = ["BatchCounter-v0", "BatchVectorCounter-v0"]

TRANSITION = np.dtype(
    [
        ("env_index", np.int64),
        ("observation", np.float64, 3),
        ("action", np.float64),
        ("reward", np.float64),
        ("next_observation", np.float64, 3),
        ("terminated", np.bool_),
        ("truncated", np.bool_),
    ],
    align=True,
)


@jit_struct
class ScriptedActor(NamedTuple):
    """Logs its transitions. It holds on every `hold_period`th decision."""

    observations: np.ndarray
    decisions: np.ndarray
    transitions: np.ndarray
    counts: np.ndarray  # Decisions, transitions, and calls of `truncate_episode`.
    hold_period: int

    def with_envs(self, options):
        return self

    def get_state(self):
        return {name: getattr(self, name) for name in ("observations", "transitions", "counts")}

    def observe_first(self, env_index, observation, mask):
        for i in range(3):
            self.observations[env_index, i] = observation[i]

    def select_action(self, env_index, action):
        self.counts[0] += 1
        action[0] = self.counts[0] % 9 / 4 - 1
        self.decisions[env_index].is_hold = self.counts[0] % self.hold_period == 0
        return self.decisions[env_index]

    def observe(self, env_index, action, reward, observation, mask, terminated, truncated):
        row = self.transitions[self.counts[1]]
        self.counts[1] += 1
        row.env_index, row.action, row.reward = env_index, action[0], reward
        row.terminated, row.truncated = terminated, truncated
        for i in range(3):
            row.observation[i] = self.observations[env_index, i]
            row.next_observation[i] = self.observations[env_index, i] = observation[i]

    def update(self):
        pass

    def truncate_episode(self, env_index, is_gap):
        self.counts[2] += 1


def create_runner(env_id, env_count=8, hold_period=UNLIMITED):
    task = create_task(EnvSpec(id=env_id))
    actor = ScriptedActor(
        np.zeros((env_count, 3)),
        Decision.create_array(env_count),
        np.zeros(2000, TRANSITION),
        np.zeros(3, np.int64),
        hold_period,
    )
    batch = task.make_batch(0, BatchOptions(env_count, 5, hold_period != UNLIMITED))
    return EnvRunner(actor, batch, task.spaces, LoopState(seed=5), trajectory_capacity=0)


def get_transitions(runner):
    return runner.agent.transitions[: runner.agent.counts[1]]


def finish_round(runner):
    runner.run_until(int(runner.state.step_count) + runner.pending_count, UNLIMITED)


def resume_runner(runner, env_id):
    resumed = create_runner(env_id)
    restore_state(resumed, capture_state(runner).get_arrays())
    resumed.restore_envs(runner.batch.capture())
    return resumed


@pytest.mark.parametrize(
    ("env_id", "hold_period", "batch_type", "reward"),
    [
        ("BatchCounter-v0", UNLIMITED, ReplayableBatch, 2),
        ("BatchVectorCounter-v0", UNLIMITED, VectorBatch, 2),
        ("BatchVectorCounter-v0", 5, ReplayableBatch, 2),
        ("BatchScaledCounter-v0", UNLIMITED, ReplayableBatch, 0.5),
        ("BatchSameStepCounter-v0", UNLIMITED, ReplayableBatch, 2),
    ],
)
def test_each_environment_has_consecutive_transitions(env_id, hold_period, batch_type, reward):
    runner = create_runner(env_id, hold_period=hold_period)
    runner.run_until(1003, UNLIMITED)
    transitions, state = get_transitions(runner), runner.state
    assert type(runner.batch) is batch_type
    assert (state.step_count, len(transitions)) == (1003, 1003 - 1003 // hold_period)
    before, after = transitions["observation"], transitions["next_observation"]
    assert (after[:, EPISODE_ID] == before[:, EPISODE_ID]).all()
    assert (after[:, STEP_INDEX] == before[:, STEP_INDEX] + 1).all()
    assert (after[:, LAST_ACTION] == 4 + 4 * transitions["action"]).all()
    assert (transitions["truncated"] == (after[:, STEP_INDEX] == TIME_LIMIT)).all()
    assert (transitions["reward"] == reward).all()
    has_ended = transitions["terminated"] | transitions["truncated"]
    for env_index in range(8):
        rows = np.flatnonzero(transitions["env_index"] == env_index)
        expected = np.where(has_ended[rows], 0, after[rows, STEP_INDEX])[:-1]
        assert len(rows) > 50
        assert (before[rows[1:], STEP_INDEX] == expected).all()
    episode_ids = before[before[:, STEP_INDEX] == 0, EPISODE_ID]
    assert len(set(episode_ids)) == len(episode_ids)
    assert state.episode_count == has_ended.sum()
    assert state.total_return == 2 * after[has_ended, STEP_INDEX].sum()


@pytest.mark.parametrize("env_id", COUNTER_IDS)
def test_continuous_stepping_resumes_exactly_after_every_round(env_id):
    expected, runner = create_runner(env_id), create_runner(env_id)
    while runner.state.step_count < 600:
        runner = resume_runner(runner, env_id)
        runner.run_until(int(runner.state.step_count) + 1, UNLIMITED)
        finish_round(runner)
        assert len(runner.batch.capture().get("actions", ())) <= 5 * TIME_LIMIT + 1
    expected.run_until(int(runner.state.step_count), UNLIMITED)
    np.testing.assert_array_equal(get_transitions(runner), get_transitions(expected))


@pytest.mark.parametrize("env_id", COUNTER_IDS)
def test_a_diverged_replay_truncates_its_episodes(env_id, monkeypatch, caplog):
    runner = create_runner(env_id)
    runner.run_until(20, UNLIMITED)
    finish_round(runner)
    saved_count = len(get_transitions(runner))
    in_progress_count = runner.batch_state.episodes["in_episode"].sum()
    monkeypatch.setattr(CounterEnv, "offset", 0.5)
    resumed = resume_runner(runner, env_id)
    assert resumed.agent.counts[2] == in_progress_count > 0
    assert resumed.state.episode_count == runner.state.episode_count
    assert "not deterministic" in caplog.text
    resumed.run_until(saved_count + 100, UNLIMITED)
    observations = get_transitions(resumed)["observation"]
    assert (observations[saved_count : saved_count + 8, STEP_INDEX] == 0).all()
    episode_ids = observations[observations[:, STEP_INDEX] == 0, EPISODE_ID] // 1
    assert len(set(episode_ids)) == len(episode_ids)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_compiled_scaling_equals_decode_actions(dtype):
    space = BoxActions(low=[-0.1, 2, -300.7, 0], high=[0.3, 2, 11, 1], dtype=dtype)
    row, values = np.zeros(4, np.float32), np.zeros(4)
    write_values = bind(ActionScaler.write_values, ActionScaler.create(space), row, values)
    samples = np.random.default_rng(0).uniform(-1.2, 1.2, (200, 4))
    for sample in [*samples, np.nan, np.inf, -np.inf, 1, -1]:
        row[:] = sample
        write_values()
        assert values.astype(dtype).tolist() == space.decode_actions(row).tolist()


def create_plan(spec):
    return jobs.create_plan(*jobs.resolve(watchlearn.load_spec(spec), FileResourceLoader()))


def run_job(spec, checkpoint_period=None):
    """Returns the agent's result and file, and the number of resumptions."""
    plan, pages, resume_count = create_plan(spec | {"seeds": 1}), {}, 0
    shard = plan.open(0, {})
    while any(
        can_checkpoint and checkpoint_period and index >= checkpoint_period
        for index, can_checkpoint in enumerate(shard.run_in_chunks())
    ):
        pages |= shard.create_checkpoint()
        shard, resume_count = plan.open(0, pages), resume_count + 1
    output = shard.get_output()
    (result,) = plan.summarize([output.data]).agents.values()
    return result, output.agents[0].file, resume_count


def create_spec(env, algorithm="dqn", env_count=8, **fields):
    settings = {"hidden": [16], "replay_size": 500, "batch_size": 16, "env_count": env_count}
    spec = {"env": env, "steps": 2503, "eval": {"every": 501, "episodes": 2}, "keep_at": "end"}
    return spec | {"agents": {algorithm: settings}} | fields


EPISODE_BUDGET = {"steps": None, "episodes": 110, "eval": {"every": 11, "source": "training"}}
SHORT_CARTPOLE = {"id": "CartPole-v1", "options": {"max_episode_steps": 20}}
SPECS = {
    "compiled": create_spec("cartpole"),
    "compiled, holds": create_spec("cartpole", "sldrl", teachers=["expert"]),
    "compiled, episodes": create_spec("cartpole", **EPISODE_BUDGET),
    "copies": create_spec("CartPole-v1", env_count=3),
    "copies, stateful wrappers and masks": create_spec("BatchWrappedCartPole-v0"),
    "vector": create_spec(SHORT_CARTPOLE),
    "vector, episodes": create_spec("CartPole-v1", **EPISODE_BUDGET),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_resumed_run_equals_the_undisturbed_run(spec, monkeypatch):
    expected, expected_file, _ = run_job(spec)
    monkeypatch.setattr(session, "YIELD_SECONDS", 1e-9)
    result, file, resume_count = run_job(spec, checkpoint_period=10)
    assert resume_count >= 15
    assert (result.runs, result.films, file) == (expected.runs, expected.films, expected_file)
    if spec["steps"]:
        assert result.runs[0].steps == [501, 1002, 1503, 2004, 2503]
    else:
        assert len(result.runs[0].scores) == 10


@pytest.mark.parametrize("env", ["cartpole", "CartPole-v1"])
def test_evaluation_does_not_change_training(env):
    evaluations = [{"every": every, "episodes": 1} for every in (77, 2503)]
    files = {run_job(create_spec(env, eval=evaluation))[1] for evaluation in evaluations}
    assert len(files) == 1


@pytest.mark.parametrize("env", ["cartpole", "CartPole-v1"])
def test_dqn_learns_in_eight_environments(env):
    spec = {"env": env, "steps": 30_000, "eval": {"every": 3000, "episodes": 3}}
    result = run_job(spec | {"agents": {"dqn": {"env_count": 8}}})[0]
    assert max(result.runs[0].scores) >= 300


def test_films_follow_the_first_environment():
    films = run_job(create_spec("cartpole", env_count=3, steps=6000))[0].films
    expected = [(0, 800), (3000, 400), (4800, 400)]
    assert [(film.first_step, len(film.reasons)) for film in films] == expected
    for film in films:
        for frame, (before, after) in enumerate(itertools.pairwise(film.observations)):
            if frame not in film.ends:  # The position is integrated from the velocity.
                assert after[0] == pytest.approx(before[0] + 0.02 * before[1], abs=0.002)


@pytest.mark.parametrize(
    ("settings", "env_id", "message"),
    [
        ({"population": 2}, "cartpole", "population"),
        ({"teachers": [{"kind": "peer"}]}, "cartpole", "peer teachers"),
        ({}, None, "no environment"),
    ],
)
def test_unsupported_combinations_are_refused(settings, env_id, message):
    recording = watchlearn.record(gymnasium.make("CartPole-v1"), lambda _: 0, episodes=2)
    agent = {"algorithm": "bc", "env_count": 2, "teachers": [recording]} | settings
    with pytest.raises(watchlearn.InvalidInput, match=f"agents.bc.env_count.*{message}"):
        watchlearn.run({"env": env_id, "steps": 100, "agents": {"bc": agent}})
