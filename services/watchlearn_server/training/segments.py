"""Segments of a run's training, step by step, for the dashboard to replay."""

from watchlearn.models.results import TrajectorySegment
from watchlearn.models.specs import TrainSpec
from watchlearn_server.agents.env_states import Reason
from watchlearn_server.training.runner import EnvRunner

SEGMENT_STEPS = 400  # Of the first environment, which is the only one recorded.
RENDERED_ENVIRONMENTS = ("foraging", "cartpole", "CartPole-v1")


def get_recorded_ranges(spec: TrainSpec, seed: int, env_count: int) -> list[range]:
    """The steps at the start, the middle and the end of the first seed's run."""
    if not spec.env or spec.env.id not in RENDERED_ENVIRONMENTS or seed != spec.seed_list[0]:
        return []
    steps, length = spec.steps or 0, SEGMENT_STEPS * env_count
    later_starts = [steps // 2, steps - length] if steps > 4 * length else []
    return [range(2 * length), *(range(start, start + length) for start in later_starts)]


def add_frame(
    segments: list[TrajectorySegment], recorded_range: range, reason: Reason, runner: EnvRunner
) -> None:
    """Adds the step that was just taken, if it was the first environment's."""
    if runner.batch_state.cursor.env_index != 0:
        return
    if not segments or segments[-1].first_step not in recorded_range:
        segments.append(TrajectorySegment(first_step=int(runner.state.step_count) - 1))
    segment = segments[-1]
    if not runner.batch_state.episodes[0].in_episode:
        segment.ends.append(len(segment.reasons))
    observation = runner.batch.envs[0].observation.tolist()
    segment.observations.append([round(value, 3) for value in observation])
    segment.reasons.append(reason.name.lower())
