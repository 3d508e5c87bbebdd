"""DQN with a torch network on the CPU continues from a checkpoint bit for bit."""

import gymnasium
import numpy as np
import pytest
from torch import nn

from helpers import create_test_agent
from watchlearn_server.buffers.replay import NO_OUTPUT, Transition
from watchlearn_server.networks.feature_extractors import FEATURE_EXTRACTORS
from watchlearn_server.serialization.checkpoints import capture_state, restore_state

SPACE = gymnasium.spaces.Box(0, 255, (20, 20), np.uint8)


def create_module(space):
    return nn.Sequential(nn.Flatten(), nn.AvgPool1d(10), nn.Linear(40, 16), nn.SiLU())


def fill_replay(replay):
    rng, transition = np.random.default_rng(0), Transition()
    transition.discount, transition.extra_output = 0.9, NO_OUTPUT
    for _ in range(len(replay.actions)):
        observation, next_observation = rng.integers(256, size=(2, 400), dtype=np.uint8)
        transition.reward, action = rng.random(), rng.integers(2, size=1)
        replay.add(observation, action, transition, next_observation, np.ones(2, np.bool_))


@pytest.mark.filterwarnings("ignore:overflow")  # The generator wraps around, and runs as Python.
@pytest.mark.parametrize("network", [{"conv": [[4, 8, 4]]}, {"feature_extractor": "lab/net"}])
def test_a_restored_learner_makes_the_same_updates(network, monkeypatch):
    """The restored one has no cached target values, and the original has most of them."""
    monkeypatch.setitem(FEATURE_EXTRACTORS, "lab/net", create_module)
    settings = {"hidden": [16], "batch_size": 8, "replay_size": 20, "target_sync": 8, **network}
    original, restored = (
        create_test_agent(SPACE, 2, learning_rate=0.01, **settings).learner for _ in range(2)
    )
    fill_replay(original.replay)
    for _ in range(24):
        restore_state(restored, capture_state(original).get_arrays())
        restored.replay.invalidate_next_values()
        assert restored.update() == original.update()
        np.testing.assert_equal(capture_state(restored).core, capture_state(original).core)
