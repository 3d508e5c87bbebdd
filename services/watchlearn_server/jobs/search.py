"""`search` jobs. A shard is one Optuna study: its trials in turn, then its best on new seeds.

Shards cannot exchange results, so the studies are independent. The job's winner is the trial with
the best search value, and the new seeds play no part in selecting it.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from pydantic import BaseModel

from watchlearn.callbacks import EvaluationEvent
from watchlearn.errors import InvalidInput, JobFailed
from watchlearn.models.results import LOWER_IS_BETTER, SearchResult, Trial
from watchlearn.models.specs import SearchSpec, TrainSpec
from watchlearn_server.jobs import search_spec
from watchlearn_server.jobs.base import Output, OutputAgent, Plan, Shard
from watchlearn_server.jobs.train import TrainPlan
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.checkpoints import Pages

if TYPE_CHECKING:
    from watchlearn_server.jobs.search_study import Study

_STATE_PAGE, _RUN_PREFIX, _AGENT_PREFIX = "search", "run ", "agent "


class TrialState(BaseModel):
    trial: Trial
    parameters: dict[str, int | float]  # As Optuna has them: a choice is its index.
    scores: list[float] = []  # At every checkpoint, of one seed after another.
    seed_index: int = 0


class StudyState(BaseModel):
    finished: list[TrialState] = []
    current: TrialState | None = None
    final_outputs: list[str] = []  # Of the best trial's `train` shards on the new seeds.


class SearchShard(Shard):
    def __init__(self, plan: SearchPlan, index: int, pages: Pages) -> None:
        self._plan, self._spec, self._index = plan, plan.spec, index
        self._trial_numbers = range(index, plan.spec.trials, plan.shards)
        self._evaluation_count = len(plan.spec.evaluation_points)
        self._state = StudyState.model_validate_json(pages.get(_STATE_PAGE, b"{}"))
        self._agent_pages = {n: page for n, page in pages.items() if n.startswith(_AGENT_PREFIX)}
        self._unsaved_pages: Pages = {}
        self._run: Shard | None = None
        self._resume_pages = {
            name.removeprefix(_RUN_PREFIX): page
            for name, page in pages.items()
            if name.startswith(_RUN_PREFIX) and page
        }
        self._run_page_names = {_RUN_PREFIX + name for name in self._resume_pages}

    @functools.cached_property
    def _study(self) -> Study:
        from watchlearn_server.jobs.search_study import Study  # Optuna is slow to import.

        study = Study(self._spec, self._plan.metric in LOWER_IS_BETTER)
        for state in self._state.finished:
            study.add_finished_trial(state.trial, state.parameters, state.scores)
        if current := self._state.current:
            study.start_trial(current.trial.number)
            study.report_scores(current.scores)
        return study

    def run_in_chunks(self) -> Iterator[bool]:
        state = self._state
        while len(state.finished) < len(self._trial_numbers):
            yield from self._run_trial_seed()
            yield True
        best = self._plan.select_best([each.trial for each in state.finished])
        while best and len(state.final_outputs) < self._spec.final_seeds:
            yield from self._run_final_seed(best)
            yield True

    def _run_trial_seed(self) -> Iterator[bool]:
        state, study = self._state, self._study
        if state.current is None:
            number = self._trial_numbers[len(state.finished)]
            parameters = study.start_trial(number)
            settings = search_spec.get_settings(self._spec, parameters)
            trial = Trial(number=number, study=self._index, settings=settings)
            state.current = TrialState(trial=trial, parameters=parameters)
        current = state.current
        try:
            plan = self._plan.create_trial_plan(current.trial)
        except InvalidInput:  # Each range fits in memory, but this combination does not.
            current.trial.state = "failed"
        else:
            run = self._run = self._run or self._open_run(plan, current.seed_index)
            run.on_evaluation = functools.partial(self._report_evaluation, current)
            yield from self._advance_run(run)
            (curve,) = run.get_curves().values()
            self._finish_trial_seed(current, has_diverged=curve.status == "diverged")
        if current.trial.state != "running":
            study.finish_trial(current.trial)
            state.finished.append(current)
            state.current = None

    def _report_evaluation(self, current: TrialState, event: EvaluationEvent) -> None:
        if self.on_evaluation:
            self.on_evaluation(event)
        current.scores.append(event.score)
        should_prune = self._study.report_scores(current.scores)
        is_last = len(current.scores) == self._evaluation_count * len(self._spec.seed_list)
        if (event.is_stopped or should_prune) and not is_last:
            current.trial.state = "pruned"
            event.stop()

    def _finish_trial_seed(self, current: TrialState, has_diverged: bool) -> None:
        trial, scores, evaluation_count = current.trial, current.scores, self._evaluation_count
        current.seed_index += 1
        if has_diverged:
            trial.state = "failed"
        elif trial.state == "running":
            # A run that stopped at its target counts with its last score.
            scores += scores[-1:] * (current.seed_index * evaluation_count - len(scores))
            self._study.report_scores(scores)
            if current.seed_index == len(self._spec.seed_list):
                last_scores = scores[evaluation_count - 1 :: evaluation_count]
                trial.state = "completed"
                trial.value = fmean(last_scores if self._spec.objective == "final" else scores)

    def _run_final_seed(self, best: Trial) -> Iterator[bool]:
        outputs = self._state.final_outputs
        run = self._run = self._run or self._open_run(
            self._plan.create_final_plan(best), len(outputs)
        )
        run.on_evaluation = self.on_evaluation
        yield from self._advance_run(run)
        output = run.get_output()
        pages = {f"{_AGENT_PREFIX}{len(outputs)}": agent.file for agent in output.agents}
        self._agent_pages |= pages
        self._unsaved_pages |= pages
        outputs.append(output.data.decode())

    def _open_run(self, plan: TrainPlan, seed_index: int) -> Shard:
        pages, self._resume_pages = self._resume_pages, {}
        return plan.open(seed_index, pages)

    def _advance_run(self, run: Shard) -> Iterator[bool]:
        state, seed_count = self._state, len(self._spec.seed_list)
        run_count = len(self._trial_numbers) * seed_count + self._spec.final_seeds
        finished_count = len(state.finished) * seed_count + len(state.final_outputs)
        finished_count += state.current.seed_index if state.current else 0
        for can_checkpoint in run.run_in_chunks():
            self.progress = (finished_count + run.progress) / run_count
            yield can_checkpoint
        self._unsaved_pages |= dict.fromkeys(self._run_page_names, b"")
        self._run, self._run_page_names = None, set()

    def create_checkpoint(self) -> Pages:
        run_pages = self._run.create_checkpoint() if self._run else {}
        run_pages = {_RUN_PREFIX + name: page for name, page in run_pages.items()}
        self._run_page_names |= run_pages.keys()
        pages, self._unsaved_pages = self._unsaved_pages, {}
        return pages | run_pages | {_STATE_PAGE: self._state.model_dump_json().encode()}

    def get_output(self) -> Output:
        name = search_spec.get_final_name(self._index)
        agents = [
            OutputAgent(name, SavedAgent.parse(file).description, file)
            for _, file in sorted(self._agent_pages.items())
        ]
        return Output(self._state.model_dump_json().encode(), agents)


class SearchPlan(Plan):
    resolve = staticmethod(search_spec.resolve)

    def __init__(self, spec: SearchSpec, inputs: Mapping[str, bytes]) -> None:
        assert spec.studies is not None, "the spec is resolved"
        self.spec, self.shards = spec, spec.studies
        self._base_spec = search_spec.to_train_spec(spec)
        self._base_plan = base = TrainPlan(self._base_spec, inputs)
        self.env, self.gpu, self.metric = base.env, base.gpu, base.metric
        self.max_parallel_shards = base.max_parallel_shards
        self.releases_gil = base.releases_gil and "conv" not in spec.ranges

    def open(self, shard: int, checkpoint: Pages) -> Shard:
        return SearchShard(self, shard, checkpoint)

    def create_trial_plan(self, trial: Trial) -> TrainPlan:
        """Raises InvalidInput if the trial's agent does not fit in memory."""
        spec = self._apply_trial(trial, f"trial-{trial.number}")
        plan = self._base_plan.with_spec(spec.model_copy(update={"keep": "none", "video": False}))
        plan.check_memory()
        return plan

    def create_final_plan(self, trial: Trial) -> TrainPlan:
        spec = self._apply_trial(trial, search_spec.get_final_name(trial.study))
        return self._base_plan.with_spec(
            spec.model_copy(update={"seeds": self.spec.final_seed_list})
        )

    def _apply_trial(self, trial: Trial, name: str) -> TrainSpec:
        return search_spec.apply_settings(self._base_spec, name, trial.settings)

    def select_best(self, trials: Sequence[Trial]) -> Trial | None:
        sign = 1 if self.metric in LOWER_IS_BETTER else -1
        completed = [trial for trial in trials if trial.state == "completed"]
        return min(completed, key=lambda t: (sign * (t.value or 0), t.number), default=None)

    def summarize(self, outputs: Sequence[bytes]) -> SearchResult:
        studies = [StudyState.model_validate_json(output) for output in outputs]
        trials = [state.trial for study in studies for state in study.finished]
        trials.sort(key=lambda trial: trial.number)
        best = self.select_best(trials)
        if best is None:
            raise JobFailed(
                f"none of the {len(trials)} trials completed: each diverged, was stopped or did "
                f"not fit in memory; narrow the ranges of {', '.join(self.spec.ranges)}"
            )
        final_outputs = [output.encode() for output in studies[best.study].final_outputs]
        final = self.create_final_plan(best).summarize(final_outputs)
        (agent,) = final.agents.values()
        return SearchResult(
            spec=self.spec,
            metric=final.metric,
            trials=trials,
            best=best,
            score=agent.summary.final if self.spec.objective == "final" else agent.summary.overall,
            final=final,
        )
