"""What the `on_evaluation` callback of an in-process run receives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from watchlearn.models.results import Run


@dataclass
class EvaluationEvent:
    """One checkpoint of one run, which is one seed of one agent."""

    agent: str
    seed: int
    step: int
    score: float
    metrics: dict[str, float]
    """The training metrics since the previous checkpoint, and `steps_per_second` so far."""
    is_stopped: bool = field(default=False, repr=False)

    @classmethod
    def from_run(
        cls, agent: str, run: Run, index: int, cpu_seconds: float | None
    ) -> EvaluationEvent:
        """`cpu_seconds` is the training time up to the checkpoint `index`, if it is known."""
        metrics = run.get_metrics(index)
        if cpu_seconds:
            metrics["steps_per_second"] = run.steps[index] / cpu_seconds
        return cls(agent, run.seed, run.steps[index], run.scores[index], metrics)

    def stop(self) -> None:
        """End this run at this checkpoint. Its agent is saved, and the other runs continue."""
        self.is_stopped = True


EvaluationCallback = Callable[[EvaluationEvent], object]
