import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import watchlearn
from helpers import create_test_agent, create_vector, list_transitions
from watchlearn.models.spaces import as_spaces
from watchlearn_server.agents.env_states import Reason
from watchlearn_server.buffers.demonstrations import (
    DemonstrationBuffer,
    Demonstrations,
    TeacherBufferOptions,
    create_demonstration_buffer,
)
from watchlearn_server.jit import Generator, bind

ALL_ALLOWED = np.ones(2, np.bool_)
NO_UPDATES = {"learning_starts": 10**6}
HOLD = "hold"


class CompiledActor:
    """Calls an agent's compiled methods for one environment, with one input and two actions."""

    def __init__(self, agent):
        self._observe_first, self._select_action, self._observe = (
            bind(function, agent)
            for function in (type(agent).observe_first, write_action, type(agent).observe)
        )

    def observe_first(self, observation):
        self._observe_first(0, create_vector(observation), ALL_ALLOWED)

    def select_action(self):
        action = np.zeros(1, np.int64)
        is_hold = self._select_action(action)
        return HOLD if is_hold else action[0]

    def observe(self, action, reward, observation, terminated=False, truncated=False):
        row = np.array([action])
        self._observe(
            0, row, reward, create_vector(observation), ALL_ALLOWED, terminated, truncated
        )


def write_action(agent, action):
    return agent.select_action(0, action).is_hold


@pytest.mark.parametrize("preset", [None, "paper"])
@pytest.mark.parametrize("algorithm", ["dqn", "bc", "sldrl"])
def test_learns_a_trivial_task(algorithm, preset):
    result = watchlearn.run(
        {
            "env": {"id": "foraging", "options": {"map": ["S...", ".#..", "...1"]}},
            "steps": 6000,
            "seeds": 5,
            "teachers": ["expert"],
            "agents": {algorithm: {"preset": preset}},
        }
    )
    assert result.agents[algorithm].summary.final.value <= 3.5  # The shortest is 3; failing, 14.


@pytest.mark.parametrize("algorithm", ["dqn", "bc", "sldrl"])
def test_learns_a_gymnasium_task_despite_a_random_teacher(algorithm):
    spec = {"env": "Match-v0", "steps": 3000, "teachers": ["random"], "agents": [algorithm]}
    assert watchlearn.run(spec).agents[algorithm].summary.final.value == 1


@pytest.mark.parametrize(("end_flags", "discount"), [((True, False), 0), ((False, True), 0.25)])
def test_truncation_bootstraps_and_termination_does_not(end_flags, discount):
    agent = create_test_agent(1, 2, gamma=0.5, n_step=2, **NO_UPDATES)
    actor = CompiledActor(agent)
    actor.observe_first(0)
    actor.observe(1, 1.0, 1)
    actor.observe(0, 2.0, 2)
    actor.observe(1, 4.0, 3, *end_flags)
    assert list_transitions(agent.learner.replay) == [
        (0, 1, 2, 0.25, 2),
        (1, 0, 4, discount, 3),
        (2, 1, 4, 2 * discount, 3),
    ]


def test_cloning_is_kept_while_dqn_learns():
    spec = {
        "env": "cartpole",
        "steps": 20_000,
        "seeds": 4,
        "teachers": ["expert"],
        "agents": ["bc"],
    }
    curve = watchlearn.run(spec).agents["bc"].summary.mean.value
    assert min(curve[10:]) >= 475


def test_watching_costs_bc_steps_unless_it_is_free():
    demonstrated = [[0]] * 3, [1] * 3, [0] * 3
    for is_free, hold_count in (False, 3), (True, 0):
        actor = CompiledActor(
            create_test_agent(1, 2, demonstrated, algorithm="bc", free_demos=is_free)
        )
        actor.observe_first(0)
        assert [actor.select_action() for _ in range(hold_count + 1)] == [HOLD] * hold_count + [1]


def create_sldrl_preferring(output, **settings):
    """Its one teacher demonstrates 1, 0, 1. Its outputs are two actions, imitate and enact."""
    demonstrated = [[1], [2], [3]], [1, 0, 1], [0, 0, 0]
    agent = create_test_agent(
        1,
        2,
        demonstrated,
        algorithm="sldrl",
        preset="paper",
        sequence_length=3,
        matching="none",
        epsilon_start=0,
        epsilon_end=0,
        gamma=0.5,
        **NO_UPDATES | settings,
    )
    _, output_biases = agent.get_policy().network.get_weights()[-1]
    output_biases[output] = 1
    return agent


def test_imitating_holds_and_stores_the_behaviour():
    agent = create_sldrl_preferring(2)
    actor = CompiledActor(agent)
    actor.observe_first(7)
    assert [actor.select_action() for _ in range(3)] == [HOLD] * 3
    assert list_transitions(agent.dqn.learner.replay) == [(7, 2, 0, 0.5, 7)] * 3
    assert agent.get_counters().activity["imitate"] == 1
    assert (agent.memory.start_states[0], agent.memory.actions[0].tolist()) == (1, [1, 0, 1])


@pytest.mark.parametrize(
    ("observations", "copied"),
    [((1, 2, 3), [1, 0, 1]), ((1, 1, 2), [1, 0, 1]), ((0, 1, 2), [1, 1, 0])],
)
def test_enacting_copies_the_behaviour_until_it_is_blocked(observations, copied):
    agent = create_sldrl_preferring(3, preload=True, memory_size=1)
    actor = CompiledActor(agent)
    actor.observe_first(0)
    actions = []
    for observation in observations:
        actions.append(actor.select_action())
        assert agent.dqn.env_states.decisions[0].reason == Reason.COPIED
        actor.observe(actions[-1], 0.0, observation)
    assert actions == copied
    assert agent.memory.slots[0].enactment_count == 1
    assert agent.dqn.learner.replay.transitions[0].extra_output == 3


def test_enact_is_masked_when_nothing_matches():
    actor = CompiledActor(agent := create_sldrl_preferring(3, learn_imitate=False))
    actor.observe_first(0)
    assert {actor.select_action() for _ in range(20)} == {0, 1}
    assert agent.get_counters().activity["enact"] == 0


def test_a_full_memory_drops_the_lowest_decrease_rate():
    memory = create_sldrl_preferring(0, preload=True, memory_size=3).memory
    assert memory.find_eviction_slot() == 0  # The oldest of equals.
    memory.slots[1].enactment_count, memory.slots[1].decrease_count = 3, 1
    memory.slots[2].enactment_count, memory.slots[2].decrease_count = 1, 1
    assert memory.find_eviction_slot() == 1


def test_negative_rewards_do_not_make_it_watch_for_ever():
    env = {"id": "foraging", "options": {"map": ["S...1"], "reward": -1, "step_reward": -1}}
    agents = {"sldrl": {"epsilon_end": 0.02}, "paper": {"algorithm": "sldrl", "preset": "paper"}}
    result = watchlearn.run({"env": env, "steps": 4000, "teachers": ["expert"], "agents": agents})
    watched = {n: sum(a.runs[0].activity["imitate"][50:]) for n, a in result.agents.items()}
    assert watched["sldrl"] < 20 < 200 < watched["paper"]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 12), st.integers(1, 5))
def test_a_segment_is_consecutive_steps_of_one_episode(episodes, capacity, length):
    positions = np.arange(len(episodes))
    demonstrated = Demonstrations(
        positions[:, None].astype(np.float32), positions[:, None] % 2, np.array(episodes)
    )
    buffer = create_demonstration_buffer(
        [(TeacherBufferOptions(capacity), demonstrated)], as_spaces(1, 2), seed=0
    )
    rows = np.zeros(length, np.int64)
    step_count = bind(
        DemonstrationBuffer.sample_segment, buffer, 0, Generator.from_labels(len(episodes))
    )(rows)
    segment = [int(buffer.observations[row, 0]) for row in rows[length - step_count :]]
    kept = [p for p in positions[-capacity:] if episodes[p] == episodes[segment[-1]]]
    assert segment == [p for p in kept if p <= segment[-1]][-length:]


def test_noise_replaces_that_fraction_of_actions():
    zeros = np.zeros(20_000, np.int64)
    demonstrated = Demonstrations(np.zeros((20_000, 1), np.float32), zeros[:, None], zeros)
    buffer = create_demonstration_buffer(
        [(TeacherBufferOptions(20_000, noise=0.2), demonstrated)], as_spaces(1, 4), seed=0
    )
    assert np.mean(buffer.actions != 0) == pytest.approx(0.2 * 3 / 4, abs=0.01)
