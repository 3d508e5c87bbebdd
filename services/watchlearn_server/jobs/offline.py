"""A `train` job with no environment: `bc` clones datasets, and is scored on held-out episodes."""

import math
import time
from collections.abc import Iterator, Mapping

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.models.agents import BcSettings
from watchlearn.models.resources import AgentDescription
from watchlearn.models.results import LOWER_IS_BETTER, Metric, Run
from watchlearn.models.spaces import BoxActions
from watchlearn.models.specs import TrainSpec
from watchlearn.models.teachers import DatasetTeacher
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.agents.bc import Bc
from watchlearn_server.agents.policy import ContinuousPolicy
from watchlearn_server.buffers.demonstrations import (
    DemonstrationBuffer,
    Demonstrations,
    TeacherBufferOptions,
    create_demonstration_buffer,
)
from watchlearn_server.buffers.replay import allocate_actions
from watchlearn_server.datasets.dataset import Dataset
from watchlearn_server.jit import Array, bind, derive_seed
from watchlearn_server.jobs.base import Output, OutputAgent, Shard
from watchlearn_server.networks.base import Network
from watchlearn_server.serialization.agent_files import save_agent
from watchlearn_server.serialization.arrays import add_prefix, encode_text, pop_prefixed
from watchlearn_server.serialization.checkpoints import (
    Checkpoint,
    Pages,
    capture_state,
    restore_state,
)
from watchlearn_server.training.metrics import MetricRecorder, has_metrics
from watchlearn_server.training.run_state import RunState, RunStates

HELD_OUT_FRACTION = 0.2
MAX_HELD_OUT_STEPS = 20_000


def split_held_out(steps: Demonstrations, seed: int) -> tuple[Demonstrations, Demonstrations]:
    """Holds out whole episodes, as adjacent steps are correlated, or the end of a single one."""
    if len(steps.actions) < 5:
        raise InvalidInput.at("teachers", "a dataset needs 5 steps, for some to be held out")
    episodes, rng = np.unique(steps.episodes), np.random.default_rng(seed)
    held_out_count = max(round(HELD_OUT_FRACTION * len(episodes)), 1)
    is_held_out = np.isin(steps.episodes, rng.permutation(episodes)[:held_out_count])
    if len(episodes) == 1:
        is_held_out[: round((1 - HELD_OUT_FRACTION) * len(is_held_out))] = False
    scored_rows = np.sort(rng.permutation(np.flatnonzero(is_held_out))[:MAX_HELD_OUT_STEPS])
    return steps.select(~is_held_out), steps.select(scored_rows)


def get_offline_metric(spec: TrainSpec) -> Metric:
    return "action_error" if spec.spaces and spec.spaces.action.is_continuous else "agreement"


def compute_action_error(
    policy: ContinuousPolicy, steps: DemonstrationBuffer, radius: Array, action: Array
) -> float:
    """The root mean square error over all steps and components, in the environment's units."""
    total = 0.0
    for row in range(len(steps.actions)):
        policy.network.predict(steps.observations[row])
        policy.write_action(policy.network.outputs[0], action)
        for i in range(len(action)):
            total += (radius[i] * (action[i] - steps.actions[row, i])) ** 2
    return math.sqrt(total / steps.actions.size)


def compute_accuracy(network: Network, steps: DemonstrationBuffer) -> float:
    """The fraction of the steps at which the highest logit is that of the demonstrated action."""
    count = 0
    for row in range(len(steps.actions)):
        network.predict(steps.observations[row])
        logits, best = network.outputs[0], 0
        for action in range(len(logits)):
            best = action if logits[action] > logits[best] else best
        count += best == steps.actions[row, 0]
    return count / len(steps.actions)


class OfflineShard(Shard):
    """A step is one update of the clone."""

    def __init__(
        self, spec: TrainSpec, inputs: Mapping[str, bytes], name: str, seed: int, pages: Pages
    ) -> None:
        settings, spaces = spec.agents[name], spec.spaces
        assert isinstance(settings, BcSettings), "checked at submission"
        assert spaces is not None, "the spec is resolved"
        training_sources, held_out_sources, self._all_sources = [], [], []
        for index, teacher in enumerate(settings.teachers or ()):
            assert isinstance(teacher, DatasetTeacher), "checked at submission"
            steps = Dataset.decode(inputs[teacher.key]).convert_to(spaces, "teachers")
            training, held_out = split_held_out(steps, derive_seed(seed, "held out", index))
            training_sources.append(
                (TeacherBufferOptions(len(training.actions), teacher.noise), training)
            )
            if spaces.action.is_continuous:
                options = TeacherBufferOptions(len(steps.actions), teacher.noise)
                self._all_sources.append((options, steps))
            held_out_sources.append((TeacherBufferOptions(len(held_out.actions)), held_out))
        self._spec, self._name, self._chunk_size = spec, name, 1 if settings.conv else 100
        self._description = AgentDescription(settings=settings, spaces=spaces, seed=seed)
        self._agent = agent = self._create_agent(training_sources)
        held_out_buffer = create_demonstration_buffer(held_out_sources, spaces, seed)
        network = agent.clone.network.share_parameters()
        if isinstance(spaces.action, BoxActions):
            buffers = spaces.action.bounds.radius, allocate_actions(spaces)
            self._compute_score = bind(
                compute_action_error, ContinuousPolicy(network), held_out_buffer, *buffers
            )
        else:
            self._compute_score = bind(compute_accuracy, network, held_out_buffer)
        self._train, self._run_state = bind(Bc.train_offline, agent), RunState(run=Run(seed=seed))
        arrays, self._cursor, _ = Checkpoint.decode(pages)
        self._metrics = MetricRecorder(agent)
        self._metrics.restore(pop_prefixed("metrics ", arrays))
        if arrays:
            self._run_state = RunState.model_validate_json(arrays.pop("run_state").tobytes())
            restore_state(agent, arrays)

    def _create_agent(self, sources: list[tuple[TeacherBufferOptions, Demonstrations]]) -> Bc:
        settings, spaces, seed = (
            self._description.settings,
            self._description.spaces,
            self._description.seed,
        )
        assert isinstance(settings, BcSettings), "checked at submission"
        demonstrations = create_demonstration_buffer(sources, spaces, seed)
        return Bc.create(settings, AgentContext(spaces, demonstrations, seed))

    def run_in_chunks(self) -> Iterator[bool]:
        yield from self._train_and_score()
        if self._all_sources and self._is_agent_kept():
            yield from self._refit()

    def _is_agent_kept(self) -> bool:
        return self._spec.keep != "none" and self._run_state.run.status != "diverged"

    def _refit(self) -> Iterator[bool]:
        """Trains the saved clone on all episodes. A resumed shard repeats this from the start."""
        self._agent = self._create_agent(self._all_sources)
        train, run = bind(Bc.train_offline, self._agent), self._run_state.run
        for start in range(0, run.total_steps, self._chunk_size):
            start_time = time.thread_time()
            train(min(self._chunk_size, run.total_steps - start), run.total_steps)
            self._run_state.cpu_seconds += time.thread_time() - start_time
            yield False
        if not self._agent.is_finite():
            run.status = "diverged"

    def _train_and_score(self) -> Iterator[bool]:
        run = self._run_state.run
        for evaluation_point in self._spec.evaluation_points[len(run.scores) :]:
            while run.total_steps < evaluation_point:
                update_count = min(self._chunk_size, evaluation_point - run.total_steps)
                start_time = time.thread_time()
                self._train(update_count, self._spec.budget)
                self._run_state.cpu_seconds += time.thread_time() - start_time
                run.total_steps += update_count
                self.progress = run.total_steps / self._spec.budget
                yield True
            if not self._agent.is_finite():
                run.status = "diverged"
                return
            run.steps.append(evaluation_point)
            run.scores.append(self._compute_score())
            if has_metrics(self._spec, run.seed):
                self._metrics.record(run)
            is_stopped = self._run_state.report_evaluation(self._name, self.on_evaluation)
            target, sign = (
                self._spec.target,
                -1 if get_offline_metric(self._spec) in LOWER_IS_BETTER else 1,
            )
            is_on_target = isinstance(target, float) and sign * run.scores[-1] >= sign * target
            if is_on_target and not run.steps_to_target:
                run.steps_to_target = evaluation_point
                is_stopped |= self._spec.stop_at_target
            if is_stopped and evaluation_point < self._spec.budget:
                run.status = "stopped"
                return

    def get_curves(self) -> dict[str, Run]:
        return {self._name: self._run_state.run}

    def create_checkpoint(self) -> Pages:
        capture = capture_state(self._agent, cursor=self._cursor)
        self._cursor = capture.get_cursor()
        capture.core["run_state"] = encode_text(self._run_state.model_dump_json())
        capture.core.update(add_prefix("metrics ", self._metrics.capture()))
        return capture.encode()

    def get_output(self) -> Output:
        output_agents, description = [], self._description
        if self._is_agent_kept():
            file = save_agent(self._agent, description, with_replay=False)
            output_agents = [OutputAgent(self._name, description, file)]
        run_states = RunStates(by_agent={self._name: self._run_state})
        return Output(run_states.model_dump_json().encode(), output_agents)
