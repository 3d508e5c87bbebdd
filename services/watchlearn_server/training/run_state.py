"""A run's scores so far. They are stored as JSON, in checkpoints and in a shard's output."""

from pydantic import BaseModel, ConfigDict, Field

from watchlearn.callbacks import EvaluationCallback, EvaluationEvent
from watchlearn.models.results import GridPaths, Run, TrajectorySegment
from watchlearn.models.videos import Video


class RunState(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    run: Run
    finished: bool = False
    cpu_seconds: float = 0.0
    kept_score: float | None = None
    segments: list[TrajectorySegment] = Field(default=[], alias="films")
    previous_totals: dict[str, float] = Field(
        default={}, alias="counted"
    )  # At the last evaluation.

    def report_evaluation(self, agent: str, callback: EvaluationCallback | None) -> bool:
        """Passes the last evaluation to `callback`, and returns whether that stopped the run."""
        if callback is None:
            return False
        event = EvaluationEvent.from_run(agent, self.run, -1, self.cpu_seconds)
        callback(event)
        return event.is_stopped


class RunStates(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    by_agent: dict[str, RunState]
    grid_paths: dict[str, GridPaths] = Field(default={}, alias="sketches")
    videos: dict[str, Video] = {}
