"""Everything that a `bandit-fit` job computes for one participant."""

from collections.abc import Iterator

import numpy as np

from watchlearn.models.bandit_fits import ModelFit, ParticipantFit, Trialwise
from watchlearn_server.bandits.behaviour import PredictiveCheck
from watchlearn_server.bandits.fitting import Fit, Fitter, assign_folds, convert_values
from watchlearn_server.bandits.likelihood import MIN_PROBABILITY
from watchlearn_server.bandits.model_trials import FitContext, ModelTrials
from watchlearn_server.bandits.models import ModelDefinition
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.trials import Labels, Trials

EXPORTED_DECIMALS = 8


class Participant:
    def __init__(self, trials: Trials, labels: Labels, context: FitContext) -> None:
        self.name = labels.participants[trials.participants[0]]
        self._missed_count = int(((trials.arms < 0) & trials.is_own).sum())
        self._trials = trials = trials.select_rows(trials.arms >= 0)
        self._own = trials.select_rows(trials.is_own)
        self._labels, self._context = labels, context
        self._predictive_check = PredictiveCheck(trials, context)
        self._fits: dict[tuple[str | None, str | None], Fit] = {}  # By model and condition.
        self._model_fits: dict[str, ModelFit] = {}

    def fit_models(self, restarts: int, seed: int) -> Iterator[float]:
        """Fit the context's models in order, yielding the progress from 0 to 1."""
        for index, model in enumerate(self._context.models.values()):
            for _ in self._fit_model(model, restarts, seed):
                yield index / len(self._context.models)

    def _fit_model(
        self, model: ModelDefinition, restarts: int, seed: int
    ) -> Iterator[float | None]:
        yield from self._context.prepare(model)
        data, own = ModelTrials(model, self._trials, self._context), self._own
        fitter = Fitter(data, self._context.arm_count, restarts, seed)
        fit = self._fits[model.name, None] = fitter.fit(
            baseline=self._fits.get((model.baseline, None))
        )
        data.trace(fit.point)  # Raises if a user's model gives invalid probabilities.
        conditions = {}
        for index in np.unique(own.conditions[~own.forced]):
            if name := self._labels.conditions[index]:
                yield None
                self._fits[model.name, name] = fitter.fit(
                    own.conditions == index, self._fits.get((model.baseline, name))
                )
                conditions[name] = self._fits[model.name, name].summary
        yield None
        self._model_fits[model.name] = ModelFit(
            **dict(fit.summary),
            held_out_log_likelihood=fitter.cross_validate(assign_folds(own.bandits)),
            simulated=self._predictive_check.simulate(data, fit.point, seed),
            conditions=conditions,
        )

    def get_fit(self) -> ParticipantFit:
        """Once `fit_models` has ended."""
        return ParticipantFit(
            participant=self.name,
            missed=self._missed_count,
            observed=self._predictive_check.observed,
            best=min(self._model_fits, key=lambda model: self._model_fits[model].bic),
            models=self._model_fits,
        )

    def trace(self, model: ModelDefinition, parameters: dict[str, float]) -> Trialwise:
        list(self._context.prepare(model))
        data, own = ModelTrials(model, self._trials, self._context), self._own
        probabilities, values = data.trace(convert_values(model, parameters))
        values = self._context.rewards.restore(values)
        log_likelihoods = np.log(np.maximum(probabilities, MIN_PROBABILITY))
        return Trialwise(
            participant=self.name,
            model=model.name,
            row=own.row_numbers.tolist(),
            bandit=[self._labels.bandits[index] for index in own.bandits],
            arm=own.arms.tolist(),
            reward=_to_optional_list(own.rewards),
            log_likelihood=_to_optional_list(np.where(own.forced, np.nan, log_likelihoods)),
            prediction_error=_to_optional_list(
                own.rewards - values[np.arange(len(values)), own.arms]
            ),
            values=values.round(EXPORTED_DECIMALS).tolist(),
        )


def _to_optional_list(values: Float64Array) -> list[float | None]:
    return [
        None if np.isnan(value) else value for value in values.round(EXPORTED_DECIMALS).tolist()
    ]
