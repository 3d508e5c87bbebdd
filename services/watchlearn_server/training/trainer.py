"""Trains one agent, evaluates it at each evaluation point, and keeps its best snapshot."""

import time
from collections.abc import Callable, Generator, Iterator

from watchlearn.models.resources import AgentDescription
from watchlearn.models.results import Run
from watchlearn.models.specs import TrainSpec
from watchlearn_server.agents.base import get_findings, get_trust
from watchlearn_server.agents.env_states import Reason
from watchlearn_server.agents.policy import Policy
from watchlearn_server.environments.base import Task
from watchlearn_server.serialization.agent_files import SavedAgent, snapshot_agent
from watchlearn_server.state_tree import NamedArrays
from watchlearn_server.training import segments
from watchlearn_server.training.evaluation import Evaluator
from watchlearn_server.training.loop import UNLIMITED
from watchlearn_server.training.metrics import MetricRecorder, has_metrics
from watchlearn_server.training.run_state import RunState
from watchlearn_server.training.runner import EnvRunner

_SCORE_TOTAL, _EPISODE_TOTAL = "earned", "episodes"  # Stored keys of `RunState.previous_totals`.


class Trainer:
    def __init__(
        self,
        members: list[EnvRunner],
        spec: TrainSpec,
        task: Task,
        description: AgentDescription,
        teacher_labels: list[str],
    ) -> None:
        """It trains the first member of a population, and evaluates them all."""
        self.runner, self._members, self._spec, self._task = members[0], members, spec, task
        self._description, self._teacher_labels, seed = (
            description,
            teacher_labels,
            description.seed,
        )
        self._recorded_ranges = segments.get_recorded_ranges(spec, seed, self.runner.env_count)
        self._evaluation_points = spec.evaluation_points
        self._target = task.get_optimal_score(seed) if spec.target == "optimal" else spec.target
        self._evaluators: dict[int, tuple[Evaluator, Policy]] = {}
        self.metrics, self._has_metrics = MetricRecorder(self.runner.agent), has_metrics(spec, seed)
        self.should_stop: Callable[[RunState], bool] = lambda _: False  # After each evaluation.
        self.kept_arrays: NamedArrays = {}
        self.run_state = RunState(run=Run(seed=seed), counted=self._get_totals())

    @property
    def elapsed(self) -> int:
        """In the unit of the budget."""
        state = self.runner.state
        return int(state.step_count if self._spec.steps else state.episode_count)

    def advance(self, until_step: int, until_episode: int = UNLIMITED) -> Iterator[None]:
        """Trains until either count is reached. Yields after each episode of an evaluation."""
        runner, state, run_state = self.runner, self.runner.state, self.run_state
        while (
            not run_state.finished
            and state.step_count < until_step
            and state.episode_count < until_episode
        ):
            evaluation_point = self._evaluation_points[len(run_state.run.scores)]
            step, start_time = int(state.step_count), time.thread_time()
            recorded_range = next((steps for steps in self._recorded_ranges if step in steps), None)
            segment_starts = [steps.start for steps in self._recorded_ranges if steps.start > step]
            # A segment needs the first step of each round, and skips the others.
            stops = [step + max(runner.pending_count, 1)] if recorded_range else segment_starts
            stop = min([until_step, *stops])
            if self._spec.steps:
                reason = runner.run_until(min(stop, evaluation_point), until_episode)
            else:
                reason = runner.run_until(stop, min(until_episode, evaluation_point))
            run_state.cpu_seconds += time.thread_time() - start_time
            if recorded_range:
                segments.add_frame(run_state.segments, recorded_range, Reason(reason), runner)
            if self.elapsed == evaluation_point:
                yield from self._run_evaluation()

    def _run_evaluation(self) -> Iterator[None]:
        run_state, run = self.run_state, self.run_state.run
        run.total_steps = int(self.runner.state.step_count)
        if not self.runner.agent.is_finite():
            run.status, run_state.finished = "diverged", True
            return
        totals = self._get_totals()
        increments = {name: totals[name] - run_state.previous_totals[name] for name in totals}
        run_state.previous_totals = totals
        score_sum, episode_count = increments.pop(_SCORE_TOTAL), increments.pop(_EPISODE_TOTAL)
        scores = []
        if self._spec.eval.source == "greedy":
            for member in self._members:
                policy, wrapper_state = member.agent.get_policy(), member.batch.get_wrapper_state()
                scores.append((yield from self._evaluate(policy, run.total_steps, wrapper_state)))
        else:
            scores = [score_sum / episode_count]
            run.capped_episodes = int(self.runner.state.capped_count)
        score = sum(scores) / len(scores)
        self._record_scores(score, scores, increments)
        is_finished = len(run.scores) == len(self._evaluation_points)
        is_on_target = self._target is not None and self._task.is_at_least_as_good(
            score, float(self._target)
        )
        if is_on_target and run.steps_to_target is None:
            run.steps_to_target = run.total_steps
            if self._spec.stop_at_target and not is_finished:
                run.status, is_finished = "stopped", True
        if self.should_stop(run_state) and not is_finished:
            run.status, is_finished = "stopped", True
        if self._spec.keep != "none" and (is_finished or self._spec.keep_at == "best"):
            self._keep_if_best(scores)
        if is_finished and self.kept_arrays:
            yield from self._evaluate_kept_agent()
        if is_finished:
            run.findings = get_findings(self.runner.agent, with_episodes=True)
        run_state.finished = is_finished

    def _evaluate(
        self, policy: Policy, seed_label: object, wrapper_state: NamedArrays
    ) -> Generator[None, None, float]:
        indices, total = range(self._spec.eval.episodes or 1), 0.0
        for episode in self.get_evaluator(policy).run_episodes(seed_label, indices, wrapper_state):
            total += episode.score
            self.run_state.run.capped_episodes += episode.is_capped
            yield
        return total / len(indices)

    def _evaluate_kept_agent(self) -> Iterator[None]:
        """The best of several noisy scores is biased upwards, so it is measured on new episodes."""
        run_state, run = self.run_state, self.run_state.run
        candidate_count = len(self._members) * len(
            run.scores if self._spec.keep_at == "best" else [0]
        )
        if candidate_count == 1 or self._task.deterministic:
            run.kept_score = run_state.kept_score
        elif self._spec.eval.source == "greedy":
            saved = SavedAgent.from_arrays(self._description, self.kept_arrays)
            policy = saved.load_policy()
            run.kept_score = yield from self._evaluate(policy, "kept", saved.wrapper_state)

    def _record_scores(self, score: float, scores: list[float], activity: dict[str, float]) -> None:
        run = self.run_state.run
        run.steps.append(run.total_steps)
        run.scores.append(score)
        if self._has_metrics:
            self.metrics.record(run, self.runner.state)
        if len(scores) > 1:
            run.members.append(scores)
        for name, count in activity.items():
            run.activity.setdefault(name, []).append(int(count))
        for label, trust in zip(self._teacher_labels, get_trust(self.runner.agent), strict=False):
            run.trust.setdefault(label, []).append(round(trust, 4))

    def _keep_if_best(self, scores: list[float]) -> None:
        """An earlier snapshot is kept only if it scored better than all later ones."""
        run_state, is_at_least_as_good = self.run_state, self._task.is_at_least_as_good
        best = next(
            score for score in scores if all(is_at_least_as_good(score, other) for other in scores)
        )
        if run_state.kept_score is None or is_at_least_as_good(best, run_state.kept_score):
            member = self._members[scores.index(best)]
            wrapper_state = member.batch.get_wrapper_state()
            self.kept_arrays = snapshot_agent(
                member.agent, self._spec.keep == "full", wrapper_state
            )
            run_state.kept_score, run_state.run.kept_step = best, run_state.run.total_steps

    def _get_totals(self) -> dict[str, float]:
        state = self.runner.state
        score_sum = state.total_length if self._task.metric == "path_length" else state.total_return
        totals = {_SCORE_TOTAL: score_sum, _EPISODE_TOTAL: state.episode_count}
        totals |= self.runner.agent.get_counters().activity
        return {name: float(value) for name, value in totals.items()}

    def get_evaluator(self, policy: Policy) -> Evaluator:
        key = id(policy.network)  # The entry holds the policy, so that the id is not reused.
        if key not in self._evaluators:
            self._evaluators[key] = Evaluator(self._task, policy, self._description.seed), policy
        return self._evaluators[key][0]
