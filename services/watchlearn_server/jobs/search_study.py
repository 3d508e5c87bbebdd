"""One Optuna study, in memory. It is rebuilt from its trials when a shard resumes."""

from collections.abc import Mapping, Sequence

import numpy as np
import optuna
from optuna import distributions
from optuna.trial import TrialState

from watchlearn.models.results import Trial
from watchlearn.models.specs import Range, SearchSpec
from watchlearn_server.jobs import search_spec

RANDOM_TRIAL_COUNT = 5  # Before the sampler models the results.
UNPRUNED_TRIAL_COUNT = 3
_STATES = {
    "completed": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.PRUNED,  # The sampler would ignore a failure, and repeat it.
}

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Study:
    """The pruner compares the mean of a trial's scores so far with those of earlier trials."""

    def __init__(self, spec: SearchSpec, is_lower_better: bool) -> None:
        self._seed = spec.seed_list[0]
        self._distributions = {name: _create_distribution(spec, name) for name in spec.ranges}
        warm_up_count = len(spec.evaluation_points) // 3
        self._study = optuna.create_study(
            direction="minimize" if is_lower_better else "maximize",
            pruner=optuna.pruners.MedianPruner(UNPRUNED_TRIAL_COUNT, warm_up_count)
            if spec.prune
            else optuna.pruners.NopPruner(),
        )

    def add_finished_trial(
        self, trial: Trial, parameters: Mapping[str, float], scores: Sequence[float]
    ) -> None:
        self._study.enqueue_trial(dict(parameters))
        self._ask_trial()
        self._report_means(scores)
        self.finish_trial(trial)

    def start_trial(self, number: int) -> dict[str, float]:
        """Its parameters depend only on `number` and on the finished trials."""
        seed = int(np.random.SeedSequence([self._seed, number]).generate_state(1)[0])
        self._study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIAL_COUNT, seed=seed
        )
        self._ask_trial()
        return self._trial.params

    def _ask_trial(self) -> None:
        self._trial = self._study.ask(self._distributions)
        self._reported_count, self._score_total = 0, 0.0

    def report_scores(self, scores: Sequence[float]) -> bool:
        """Takes all the current trial's scores so far, and returns whether to prune it."""
        self._report_means(scores)
        return self._trial.should_prune()

    def _report_means(self, scores: Sequence[float]) -> None:
        for index in range(self._reported_count, len(scores)):
            self._score_total += scores[index]
            self._trial.report(self._score_total / (index + 1), index)
        self._reported_count = len(scores)

    def finish_trial(self, trial: Trial) -> None:
        self._study.tell(self._trial, trial.value, _STATES[trial.state])


def _create_distribution(spec: SearchSpec, name: str) -> distributions.BaseDistribution:
    values = spec.ranges[name]
    if not isinstance(values, Range):
        return distributions.CategoricalDistribution(range(len(values)))
    if search_spec.get_setting_type(spec, name, values.low) is int:
        return distributions.IntDistribution(int(values.low), int(values.high), values.log)
    return distributions.FloatDistribution(values.low, values.high, values.log)
