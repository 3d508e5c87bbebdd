"""Maximum-likelihood fits of one model to one participant, and their cross-validation."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from watchlearn.models.bandit_fits import Parameters
from watchlearn.models.bandits import RANDOM_MODEL
from watchlearn_server.bandits.model_trials import ChoiceSubset, ModelTrials
from watchlearn_server.bandits.models import ModelDefinition
from watchlearn_server.bandits.optimizer import Optimizer
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.jit import BoolArray, IntArray

SIGNIFICANCE_LEVEL = 0.05
PROFILE_DROP = 1.92  # The fall in log-likelihood at the ends of a 95% profile interval.
FOLD_COUNT = 4


class Fit(NamedTuple):
    point: Float64Array
    summary: Parameters


class Fitter:
    """Fits one model to subsets of one participant's choices."""

    def __init__(self, data: ModelTrials, arm_count: int, restarts: int, seed: int) -> None:
        self._data, self._model, self._arm_count = data, data.model, arm_count
        self._restarts, self._seed = restarts, seed
        self._dimension = len(self._model.parameters)

    def fit(self, own_mask: BoolArray | bool = True, baseline: Fit | None = None) -> Fit:
        """`baseline` is the nested model's fit. This one's likelihood is then never lower."""
        subset = self._data.select_choices(own_mask)
        if not self._dimension:
            return self._summarise(subset, np.zeros(0), [], 0)
        optimizer = Optimizer(subset.objective, len(subset.participants), self._dimension)
        nested_points, identifiable_count = np.zeros((0, self._dimension)), self._dimension
        if baseline:
            nested_points = np.pad(baseline.point, (0, self._dimension - len(baseline.point)))[None]
            if not subset.has_demonstrations:
                unidentified = baseline.summary.unidentified
                return self._summarise(subset, nested_points[0], unidentified, len(baseline.point))
        starts = optimizer.select_starts(self._restarts, np.random.default_rng(self._seed))
        optimum, score = optimizer.find_maximum(np.vstack([nested_points, starts]))
        point = max([*nested_points, optimum], key=subset.compute_log_likelihood)
        unidentified = self._find_unidentified(optimizer, point, score, subset.choice_count)
        return self._summarise(subset, point, unidentified, identifiable_count)

    def _find_unidentified(
        self, optimizer: Optimizer, point: Float64Array, score: float, choice_count: int
    ) -> list[str]:
        """Return the parameters whose profile interval is unbounded, or spans their whole range.

        If the model does not beat guessing, only its lapse rate means anything.
        """
        gain = score + choice_count * math.log(self._arm_count)
        if scipy.special.chdtrc(self._dimension, 2 * max(gain, 0)) > SIGNIFICANCE_LEVEL:
            return [name for name in self._model.parameters if name != "lapse"]
        return [
            name
            for i, (name, parameter) in enumerate(self._model.parameters.items())
            if optimizer.can_exceed(score - PROFILE_DROP, point, i, 1.0)
            and (
                parameter.is_unbounded or optimizer.can_exceed(score - PROFILE_DROP, point, i, 0.0)
            )
        ]

    def _summarise(
        self,
        subset: ChoiceSubset,
        point: Float64Array,
        unidentified: list[str],
        identifiable_count: int,
    ) -> Fit:
        """Only the first `identifiable_count` parameters are reported. AIC and BIC count all."""
        values = dict(list(convert_point(self._model, point).items())[:identifiable_count])
        log_likelihood = subset.compute_log_likelihood(point)
        summary = Parameters(
            trials=subset.choice_count,
            log_likelihood=log_likelihood,
            lapse=values.get("lapse", float(self._model.name == RANDOM_MODEL)),
            social_weight=values.get("social_weight"),
            parameters=values,
            unidentified=unidentified,
            aic=2 * self._dimension - 2 * log_likelihood,
            bic=self._dimension * math.log(subset.choice_count) - 2 * log_likelihood,
        )
        return Fit(point, summary)

    def cross_validate(self, folds: IntArray) -> float:
        """Return the log-likelihood of each fold under a fit to the others, summed.

        Those fits have a weak prior, since one at a bound can rule out a held-out choice.
        """
        total = 0.0
        for fold in np.unique(folds):
            point = np.zeros(0)
            if self._dimension:
                training = self._data.select_choices(folds != fold)
                optimizer = Optimizer(
                    training.objective, len(training.participants), self._dimension, use_prior=True
                )
                starts = optimizer.select_starts(1, np.random.default_rng(self._seed))
                point = optimizer.find_maximum(starts)[0]
            total += self._data.select_choices(folds == fold).compute_log_likelihood(point)
        return total


def convert_point(model: ModelDefinition, point: Float64Array) -> dict[str, float]:
    return {
        name: float(parameter.to_value(unit))
        for (name, parameter), unit in zip(model.parameters.items(), point, strict=True)
    }


def convert_values(model: ModelDefinition, values: dict[str, float]) -> Float64Array:
    """The inverse of `convert_point`. An absent parameter gets its lower bound."""
    return np.array(
        [each.to_unit(values.get(name, each.low)) for name, each in model.parameters.items()]
    )


def assign_folds(bandits: IntArray) -> IntArray:
    """Hold out whole bandits if there are enough, and otherwise runs of consecutive trials."""
    indices = np.unique(bandits, return_inverse=True)[1]
    if indices[-1] + 1 >= FOLD_COUNT:
        return indices % FOLD_COUNT
    return np.arange(len(bandits)) * FOLD_COUNT // len(bandits)
