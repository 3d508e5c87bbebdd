"""The sums from which training metrics are computed.

A learner keeps one of these records in its state, under `Scope.METRICS`. Each field is reported
under its own name, divided by `sample_count`. The trainer resets the record at each evaluation.
"""

from watchlearn_server.jit import Record


class MetricSums(Record):
    sample_count: int = 0


class DqnMetrics(MetricSums):
    td_loss: float = 0.0
    q_value: float = 0.0


class ExplorationMetrics(MetricSums):
    epsilon: float = 0.0


class SacMetrics(MetricSums):
    critic_loss: float = 0.0
    actor_loss: float = 0.0
    q_value: float = 0.0
    entropy: float = 0.0
    temperature: float = 0.0


class PpoMetrics(MetricSums):
    policy_loss: float = 0.0
    value_loss: float = 0.0
    entropy: float = 0.0


class CloneMetrics(MetricSums):
    clone_loss: float = 0.0
