"""`train` jobs. A shard is one seed of an agent, and of any `bc` agents with `demos_from` it."""

import copy
import weakref
from collections.abc import Iterator, Mapping, Sequence

from watchlearn.models.datasets import ImportReport
from watchlearn.models.results import (
    LOWER_IS_BETTER,
    AgentResult,
    GridPaths,
    Metric,
    Run,
    TrainResult,
)
from watchlearn.models.specs import TrainSpec
from watchlearn.models.statistics import Estimate
from watchlearn.models.teachers import DatasetTeacher
from watchlearn.models.videos import Video
from watchlearn_server.agents import memory_limits
from watchlearn_server.agents.sldrl.agent import Sldrl
from watchlearn_server.analysis import curves, statistics
from watchlearn_server.datasets.dataset import Dataset
from watchlearn_server.environments import create_task
from watchlearn_server.environments.foraging import ForagingTask
from watchlearn_server.jobs import train_spec
from watchlearn_server.jobs.base import Inputs, Output, OutputAgent, Plan, Shard
from watchlearn_server.jobs.offline import OfflineShard, get_offline_metric
from watchlearn_server.serialization import migrations
from watchlearn_server.serialization.agent_files import SavedAgent, encode_agent_file
from watchlearn_server.serialization.arrays import add_prefix, encode_text, pop_prefixed
from watchlearn_server.serialization.checkpoints import (
    Checkpoint,
    Pages,
    capture_state,
    restore_state,
)
from watchlearn_server.training import video
from watchlearn_server.training.grid_paths import trace_grid_paths
from watchlearn_server.training.run_state import RunState, RunStates
from watchlearn_server.training.session import JobContext, TrainingSession


class TrainShard(Shard):
    def __init__(self, job: JobContext, names: list[str], seed: int, pages: Pages) -> None:
        self._job, self._names, self._seed = job, names, seed
        self._sessions: dict[str, TrainingSession] = {}
        arrays, self._cursor, version = Checkpoint.decode(pages)
        task = job.task
        self._has_video = job.spec.video and seed == job.spec.seed_list[0]
        if self._has_video and not arrays:
            video.render_first_frame(task)
        if arrays and migrations.can_resume(
            arrays, version, task.spaces, task.requires_observation_scaling
        ):
            run_states = RunStates.model_validate_json(arrays.pop("run_states").tobytes())
            for index, (name, run_state) in enumerate(run_states.by_agent.items()):
                session = self._get_session(name)
                session.trainer.run_state = run_state
                session.trainer.kept_arrays = pop_prefixed(f"kept {index} ", arrays)
                session.trainer.metrics.restore(pop_prefixed(f"metrics {index} ", arrays))
                restore_state(session, pop_prefixed(f"{index}.", arrays))
                session.trainer.runner.restore_envs(pop_prefixed(f"wrappers {index} ", arrays))
            restore_state({}, arrays)  # It refuses any that remain.

    def _get_session(self, name: str) -> TrainingSession:
        """Created at first use, because `demos_from` needs the finished log of the first agent."""
        if name not in self._sessions:
            demonstrations = None
            if name != self._names[0]:
                first = self._sessions[self._names[0]]
                watcher = first.trainer.runner.agent
                assert isinstance(watcher, Sldrl), "checked at submission"
                demonstrations = watcher.watch_log.get_demonstrations(), first.task.spaces
            logs_watched_steps = demonstrations is None and len(self._names) > 1
            self._sessions[name] = session = TrainingSession(
                self._job, name, self._seed, logs_watched_steps, demonstrations
            )
            shard = weakref.proxy(self)  # A cycle would delay the release of the replay buffer.
            session.trainer.should_stop = lambda state: state.report_evaluation(
                name, shard.on_evaluation
            )
        return self._sessions[name]

    def run_in_chunks(self) -> Iterator[bool]:
        for index, name in enumerate(self._names):
            session = self._get_session(name)
            for can_checkpoint in session.run_in_chunks():
                fraction = min(session.trainer.elapsed / self._job.spec.budget, 1)
                self.progress = (index + fraction) / len(self._names)
                yield can_checkpoint

    def _get_run_states(self) -> RunStates:
        sessions = list(self._sessions.items())  # Another thread may call `curves`.
        return RunStates(by_agent={name: session.trainer.run_state for name, session in sessions})

    def get_curves(self) -> dict[str, Run]:
        return {name: state.run for name, state in self._get_run_states().by_agent.items()}

    def create_checkpoint(self) -> Pages:
        sessions = list(self._sessions.values())
        capture = capture_state(sessions, cursor=self._cursor)
        self._cursor = capture.get_cursor()
        capture.core["run_states"] = encode_text(self._get_run_states().model_dump_json())
        for index, session in enumerate(sessions):
            env_arrays = session.trainer.runner.batch.capture()
            capture.core.update(add_prefix(f"wrappers {index} ", env_arrays))
            capture.core.update(add_prefix(f"kept {index} ", session.trainer.kept_arrays))
            capture.core.update(add_prefix(f"metrics {index} ", session.trainer.metrics.capture()))
        return capture.encode()

    def get_output(self) -> Output:
        spec, task, _ = self._job
        run_states, output_agents = self._get_run_states(), []
        for name, session in self._sessions.items():
            trainer, description = session.trainer, session.describe_output_agent()
            if trainer.kept_arrays:
                file = encode_agent_file(trainer.kept_arrays, description)
                output_agents.append(OutputAgent(name, description, file))
                if self._has_video:
                    saved = SavedAgent.from_arrays(description, trainer.kept_arrays)
                    run_states.videos[name] = video.record_video(task, saved, self._seed)
            is_drawn = (
                self._seed == spec.seed_list[0] and trainer.run_state.run.status != "diverged"
            )
            if is_drawn and isinstance(task, ForagingTask):
                run_states.grid_paths[name] = trace_grid_paths(
                    trainer.runner.agent, task, self._seed
                )
        return Output(run_states.model_dump_json().encode(), output_agents)


class TrainPlan(Plan):
    metric: Metric

    @staticmethod
    def resolve(spec: TrainSpec, inputs: Inputs) -> TrainSpec:
        if spec.video:
            video.check_can_render(create_task(spec.env) if spec.env else None)
        return train_spec.resolve(spec, inputs)

    def __init__(self, spec: TrainSpec, inputs: Mapping[str, bytes]) -> None:
        self._inputs, self._task = inputs, create_task(spec.env) if spec.env else None
        self._set_spec(spec)

    def with_spec(self, spec: TrainSpec) -> TrainPlan:
        """The plan of another resolved spec with the same environment and inputs."""
        plan = copy.copy(self)
        plan._set_spec(spec)
        return plan

    def check_memory(self) -> None:
        memory_limits.check_memory(self._max_agent_bytes, "agents")

    def _set_spec(self, spec: TrainSpec) -> None:
        self._spec, self._seeds = spec, spec.seed_list
        groups: dict[str, list[str]] = {}
        for name, agent in spec.agents.items():
            first = getattr(agent, "demos_from", None) or name
            groups.setdefault(first, [first]).extend([name] if name != first else [])
        self._groups = list(groups.values())
        self.shards = len(self._seeds) * len(self._groups)
        self.env = spec.env.id if spec.env else None
        self.gpu = any(agent.device == "cuda" for agent in spec.agents.values())
        self.metric = self._task.metric if self._task else get_offline_metric(spec)
        uses_torch = self.gpu or any(a.conv or a.feature_extractor for a in spec.agents.values())
        self.releases_gil = not uses_torch and (self._task is None or self._task.compiled)
        spaces = self._task.spaces if self._task else spec.spaces
        assert spaces is not None, "the spec is resolved"
        self._max_agent_bytes = max(
            memory_limits.estimate_agent_bytes(agent, spaces) for agent in spec.agents.values()
        )
        self.max_parallel_shards = max(memory_limits.MEMORY_BYTES // 2 // self._max_agent_bytes, 1)

    def open(self, shard: int, checkpoint: Pages) -> Shard:
        seed_index, group_index = divmod(shard, len(self._groups))
        names, seed = self._groups[group_index], self._seeds[seed_index]
        if self._task is None:
            return OfflineShard(self._spec, self._inputs, names[0], seed, checkpoint)
        return TrainShard(JobContext(self._spec, self._task, self._inputs), names, seed, checkpoint)

    def summarize(self, outputs: Sequence[bytes]) -> TrainResult:
        spec = self._spec
        states: dict[str, list[RunState]] = {name: [] for name in spec.agents}
        grid_paths: dict[str, GridPaths] = {}
        videos: dict[str, Video] = {}
        for output in map(RunStates.model_validate_json, outputs):
            grid_paths |= output.grid_paths
            videos |= output.videos
            for name, state in output.by_agent.items():
                states[name].append(state)
        runs = {name: [state.run for state in states[name]] for name in states}
        checkpoints, lower_is_better = spec.evaluation_points, self.metric in LOWER_IS_BETTER
        scores = curves.score_matrices(runs, len(checkpoints), lower_is_better)
        agents = {
            name: AgentResult(
                runs=runs[name],
                summary=curves.summarize(runs[name], scores[name], spec.target is not None),
                kept_score=_estimate_kept_score(runs[name]),
                sketch=grid_paths.get(name),
                films=states[name][0].segments,
                video=videos.get(name),
            )
            for name in runs
        }
        return TrainResult(
            spec=spec,
            metric=self.metric,
            checkpoints=checkpoints,
            agents=agents,
            comparisons=statistics.compare(
                scores, spec.compare or [], checkpoints, lower_is_better
            ),
            import_reports=self._get_import_reports(),
            cpu_seconds={name: [state.cpu_seconds for state in states[name]] for name in states},
        )

    def _get_import_reports(self) -> dict[str, ImportReport]:
        teachers = (
            teacher for agent in self._spec.agents.values() for teacher in agent.teachers or ()
        )
        labels = {t.key: t.path or t.label for t in teachers if isinstance(t, DatasetTeacher)}
        reports = {
            label: Dataset.decode(self._inputs[key]).import_report for key, label in labels.items()
        }
        return {label: report for label, report in reports.items() if report}


def _estimate_kept_score(runs: list[Run]) -> Estimate | None:
    scores = [run.kept_score for run in runs if run.kept_score is not None]
    return statistics.mean_estimate(scores) if scores else None
