"""Episode and return bookkeeping for `bc`, which alternates between a clone and its base."""

from watchlearn_server.jit import Record, inline, jitable, stored_as

BASE_POLICY = -1  # The base algorithm, exploring as usual.


class EpisodeState(Record):
    """The current episode of one environment."""

    active_policy: int = stored_as("active_policy", BASE_POLICY)
    is_scored: bool = stored_as("scored")  # One policy has controlled all of it so far.
    step_count: int = stored_as("steps")
    score: float = stored_as("score")
    discount: float = stored_as("discount", 1.0)


@inline
def add_reward(
    episode: EpisodeState, reward: float, gamma: float, discounted_weight: float
) -> None:
    """The score is the return plus a multiple of the discounted return, so earlier is better."""
    episode.step_count += 1
    episode.score += reward * (1 + discounted_weight * episode.discount)
    episode.discount *= gamma


class ReturnStats(Record):
    """The scores of the episodes that one policy controlled."""

    step_count: int = stored_as("steps")
    episode_count: int = stored_as("episodes")
    average: float = stored_as("average")


@jitable
def record_score(stats: ReturnStats, score: float, horizon: int) -> None:
    """The moving average covers about the last `horizon` episodes."""
    stats.episode_count += 1
    stats.average += (score - stats.average) / min(stats.episode_count, horizon)
