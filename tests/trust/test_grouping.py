import numpy as np
import pytest

from watchlearn_server.agents.trust.grouping import group_episodes


def generate_log(operator_count, episode_count, length, is_discrete, noise=0.1):
    """Each operator has its own nonlinear policy. The last one is random if there are several."""
    rng = np.random.default_rng(operator_count)
    authors = rng.permutation(np.arange(episode_count) % operator_count)
    lengths = rng.integers(length // 2, length + 1, episode_count)
    observations, owners = rng.normal(size=(lengths.sum(), 5)), authors.repeat(lengths)
    hidden = np.tanh(observations @ rng.normal(size=(5, 8)))
    outputs = np.einsum("ni,nij->nj", hidden, rng.normal(size=(operator_count, 8, 3))[owners]) / 4
    outputs[(owners == operator_count - 1) & (operator_count > 1)] = 0
    outputs += rng.normal(0, noise, outputs.shape)
    actions = outputs.argmax(axis=1)[:, None] if is_discrete else np.float32(outputs.clip(-1, 1))
    return authors, (np.float32(observations * [1, 10, 100, 0.01, 1]), actions, lengths)


@pytest.mark.parametrize("is_discrete", [False, True])
@pytest.mark.parametrize(
    ("operator_count", "episode_count", "length"), [(1, 40, 100), (3, 15, 400), (4, 600, 40)]
)
def test_each_operator_gets_one_group(operator_count, episode_count, length, is_discrete):
    authors, log = generate_log(operator_count, episode_count, length, is_discrete)
    groups = group_episodes(*log).groups
    assert groups.max() + 1 == operator_count
    majorities = [np.bincount(authors[groups == group]).max() for group in range(operator_count)]
    assert sum(majorities) >= 0.97 * episode_count


@pytest.mark.parametrize("lengths", [[], [1], [1] * 9, [3, 200]])
def test_a_tiny_or_constant_log_is_one_group(lengths):
    observations, actions = np.ones((sum(lengths), 2), np.float32), np.zeros((sum(lengths), 1), int)
    grouping = group_episodes(observations, actions, np.array(lengths, np.int64))
    assert grouping.groups.tolist() == [0] * len(lengths)
