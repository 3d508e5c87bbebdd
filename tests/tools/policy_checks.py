"""Training one agent, and comparing the three ways to run its policy."""

import numpy as np
import onnxruntime
from gymnasium import spaces as gym

import watchlearn
from watchlearn.models.spaces import Box


def train_agent(settings, steps, env_factory=None, feature_extractor=None, **spec):
    """Returns the agent's file."""
    spec |= {"steps": steps, "eval": {"every": steps, "episodes": 1}, "agents": {"a": settings}}
    result = watchlearn.run(spec, env=env_factory, feature_extractor=feature_extractor, workers=1)
    return result.saved("a", 0)


def assert_same_actions(path, env=None, feature_extractor=None):
    """Compares the loaded policy and its export with an `evaluate` job. Returns an episode."""
    spec = {"kind": "evaluate", "agent": str(path), "episodes": 6, "record": True}
    episodes = watchlearn.run(
        spec, env=env, feature_extractor=feature_extractor, workers=1
    ).episodes
    rows = np.float32([row for episode in episodes for row in episode.observations[:-1]])
    expected = np.array([action for episode in episodes for action in episode.actions])
    assert len(np.unique(expected)) > 1, "a constant policy would agree with many others"

    policy = watchlearn.load_policy(path, feature_extractor=feature_extractor)
    space = policy.description.spaces.observation
    if isinstance(space, Box):
        observations = list(rows.reshape(-1, *space.shape))
    else:
        env_space = env().observation_space
        observations = [gym.unflatten(env_space, row) for row in rows]
    session = onnxruntime.InferenceSession(policy.export("policy.onnx"))
    for actual in (
        policy.predict(observations),
        [policy.predict(observation) for observation in observations],
        session.run(["action"], {"observation": rows})[0],
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    return episodes[0]
