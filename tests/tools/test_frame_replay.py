"""A replay buffer that stores each frame of a stack once returns exactly what it was given."""

import collections

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import watchlearn
from watchlearn.models.agents import DqnSettings
from watchlearn.models.spaces import as_spaces
from watchlearn_server.agents import memory_limits, presets
from watchlearn_server.buffers.replay import ArrayStorage, ReplayBuffer, Transition
from watchlearn_server.jit import bind
from watchlearn_server.serialization import checkpoints
from watchlearn_server.serialization.checkpoints import Checkpoint, capture_state, restore_state

SPACES = as_spaces(gymnasium.spaces.Box(0, 255, (4, 16, 16), np.uint8), 2)
SIZE = SPACES.observation.size


def read_transition(replay, row, pair):
    observation, next_observation = replay.observations[row], replay.next_observations[row]
    for i in range(len(observation)):
        pair[0, i], pair[1, i] = observation[i], next_observation[i]


def generate_pairs(seed, env_count=1, n_step=1, episode_length=50, is_stacked=True):
    """Interleaved (observation, next observation), as `FrameStackObservation` would give them."""
    rng, histories = np.random.default_rng(seed), [[] for _ in range(env_count)]
    while True:
        for history in histories:
            if rng.random() < 1 / episode_length:
                history.clear()
            frame = rng.integers(256, size=SIZE // 4, dtype=np.uint8)
            history += [frame] * (1 if history else 4 + n_step)
            pair = np.array([np.ravel(history[-4 - n_step : -n_step]), np.ravel(history[-4:])])
            yield pair if is_stacked else rng.integers(256, size=pair.shape, dtype=np.uint8)


def add_pairs(replay, pairs, count, expected):
    add, transition = bind(ReplayBuffer.add, replay), Transition()
    for _ in range(count):
        expected.append(pair := next(pairs))
        add(pair[0], np.zeros(1, np.int64), transition, pair[1], np.ones(2, np.bool_))


def assert_holds(replay, expected):
    read, pair = bind(read_transition, replay), np.zeros((2, SIZE), np.uint8)
    assert replay.get_size() == len(expected)
    for age, expected_pair in enumerate(reversed(expected), start=1):
        read(int(replay.rows_written[0] - age) % len(replay.actions), pair)
        assert np.array_equal(pair, expected_pair), age


@settings(max_examples=25)
@given(
    capacity=st.integers(1, 200),
    phases=st.lists(
        st.tuples(st.integers(0, 300), st.integers(1, 20), st.integers(1, 5), st.booleans()),
        min_size=1,
        max_size=5,
    ),
)
def test_any_observations_survive_wrapping_growth_and_checkpoints(capacity, phases):
    replay, expected = ReplayBuffer.create(capacity, SPACES, 2), collections.deque(maxlen=capacity)
    pages, cursor = {}, None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "PAGE_BYTES", 5000)
        for seed, (count, env_count, n_step, is_stacked) in enumerate(phases):
            add_pairs(
                replay, generate_pairs(seed, env_count, n_step, 9, is_stacked), count, expected
            )
            pages |= capture_state({"replay": replay}, cursor=cursor).encode()
            arrays, cursor, _ = Checkpoint.decode(pages)
            replay = ReplayBuffer.create(capacity, SPACES, 2)
            restore_state({"replay": replay}, arrays)
            assert_holds(replay, expected)


@pytest.mark.parametrize(("env_count", "n_step"), [(1, 1), (8, 3)])
def test_a_transition_takes_about_one_frame(env_count, n_step):
    replay, expected = ReplayBuffer.create(2000, SPACES, 2), collections.deque(maxlen=2000)
    add_pairs(replay, generate_pairs(0, env_count, n_step), 7000, expected)
    assert_holds(replay, expected)
    ring = replay.storage.ring
    assert ring.counters.ring_size <= 1.13 * 2000
    assert not ring.frames[ring.counters.ring_size :].any()


@pytest.mark.parametrize("capacity", [3, 1500, 4000])
@pytest.mark.parametrize("saved_count", [0, 900, 2500])
@pytest.mark.parametrize("is_format_2", [False, True])
def test_a_saved_buffer_loads_with_any_capacity(capacity, saved_count, is_format_2):
    saved, pairs = ReplayBuffer.create(1500, SPACES, 2), generate_pairs(0)
    if is_format_2:
        storage = ArrayStorage.create(1500, SPACES)
        saved = saved._replace(storage=storage, **storage._asdict())
    expected = collections.deque(maxlen=1500)
    add_pairs(saved, pairs, saved_count, expected)
    replay, expected = (
        ReplayBuffer.create(capacity, SPACES, 2),
        collections.deque(expected, capacity),
    )
    restore_state({"replay": replay}, capture_state({"replay": saved}).get_arrays())
    assert_holds(replay, expected)
    add_pairs(replay, pairs, 700, expected)
    assert_holds(replay, expected)


def resolve_replay_size(monkeypatch, shape, limit_gib, **settings):
    monkeypatch.setattr(memory_limits, "MAX_AGENT_BYTES", limit_gib * 2**30)
    task = presets.TaskInfo(as_spaces(gymnasium.spaces.Box(0, 255, shape, np.uint8), 2))
    return presets.resolve_settings(DqnSettings(**settings), task, "dqn").replay_size


@pytest.mark.parametrize(
    ("shape", "limit_gib", "expected"),
    [
        ((4, 84, 84), 8, 100_000),
        ((4, 96, 96, 3), 16, 34_000),
        ((4, 84, 84), 4, 57_000),  # The limit must hold even if no frame repeats.
        ((3, 84, 84), 16, 45_000),  # Color channels, which do not repeat.
        ((84, 84, 4), 16, 19_000),
    ],
)
def test_the_default_size_counts_a_repeated_frame_once(shape, limit_gib, expected, monkeypatch):
    assert resolve_replay_size(monkeypatch, shape, limit_gib) == pytest.approx(expected, abs=500)


def test_the_memory_limit_assumes_that_no_frame_repeats(monkeypatch):
    with pytest.raises(watchlearn.InvalidInput, match=r"needs 10\.5 GiB"):
        resolve_replay_size(monkeypatch, (4, 84, 84), limit_gib=8, replay_size=200_000)


@pytest.mark.long
def test_an_atari_game_trains_with_the_standard_preprocessing():
    pytest.importorskip("ale_py", reason="it has no wheel for Python 3.15")
    env = {"id": "ALE/Breakout-v5", "options": {"max_num_frames_per_episode": 400}}
    spec = {"env": env, "steps": 300, "eval": {"every": 300, "episodes": 1}, "video": True}
    result = watchlearn.run(spec | {"agents": ["dqn"]})
    (run,) = result.agents["dqn"].runs
    space = watchlearn.load_policy(result.saved("dqn", 0)).description.spaces.observation
    assert (space.shape, space.dtype) == ([4, 84, 84], "uint8")
    assert 90 < run.metrics["episode_length"][0] <= 100  # Four frames a step, after the no-ops.
    assert run.metrics["td_loss"][0] > 0
    assert result.agents["dqn"].video.steps > 90
