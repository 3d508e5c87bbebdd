"""A choice model together with the trials that it runs on."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, get_type_hints

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn_server.bandits import rules
from watchlearn_server.bandits.estimators import Estimator, TrainingConfig
from watchlearn_server.bandits.likelihood import (
    InterpolatedLikelihood,
    ModelRunner,
    Objective,
    Trial,
    create_parameter_record,
)
from watchlearn_server.bandits.models import ModelDefinition
from watchlearn_server.bandits.social_counts import compute_social_counts
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.trials import Trials
from watchlearn_server.jit import BoolArray, Generator, IntArray, bind

WEIGHT_NODE_COUNT = 33
_RULE_PARAMETER_NAMES = tuple(get_type_hints(rules.RuleParameters))


class RewardScale(NamedTuple):
    """Models see (reward - centre) / scale, so that no fit depends on the rewards' units."""

    centre: float
    scale: float
    low: float
    high: float
    is_binary: bool

    @staticmethod
    def from_rewards(rewards: Float64Array) -> RewardScale:
        """Two values become -1 and 1. More than two get a mean of 0 and a deviation of 1."""
        observed = np.sort(rewards[~np.isnan(rewards)])
        distinct = np.unique(observed).tolist()
        if len(distinct) > 2:
            return RewardScale(
                float(observed.mean()), float(observed.std()), distinct[0], distinct[-1], False
            )
        if len(distinct) < 2:  # A lone positive value is a success, and any other is a failure.
            value = distinct[0] if distinct else 0.0
            distinct = [0.0, value] if value > 0 else [value, 1.0]
        low, high = distinct
        return RewardScale((low + high) / 2, (high - low) / 2, low, high, True)

    def standardise(self, rewards: Float64Array) -> Float64Array:
        return (rewards - self.centre) / self.scale

    def restore(self, values: Float64Array) -> Float64Array:
        return values * self.scale + self.centre


class FitContext:
    """What all participants of one table share."""

    def __init__(
        self, models: Sequence[ModelDefinition], rewards: RewardScale, config: TrainingConfig
    ) -> None:
        self.models = {model.name: model for model in models}
        self.rewards, self.arm_count = rewards, config.arm_count
        self.estimators = {
            m.estimator: Estimator(m.estimator, config) for m in models if m.estimator
        }

    def prepare(self, model: ModelDefinition) -> Iterator[float]:
        """Load or train the model's estimator, if it has one."""
        if model.estimator:
            yield from self.estimators[model.estimator].prepare()


class ChoiceSubset(NamedTuple):
    """Some of the free choices. The model still learns from every trial on their bandits."""

    objective: Objective  # For searches and samplers.
    participants: IntArray  # Of each of the objective's rows.
    runner: ModelRunner
    choice_count: int
    has_demonstrations: bool

    def compute_log_likelihood(self, point: Float64Array) -> float:
        compute = bind(ModelRunner.compute_log_likelihood, self.runner)
        return compute(point, 0, len(self.runner.trials))


class ModelTrials:
    """One instance is not thread-safe, because its runners share the model's state."""

    def __init__(self, model: ModelDefinition, trials: Trials, context: FitContext) -> None:
        """`trials` has no missed trials. `context.prepare(model)` must have run."""
        self.model, self._arm_count = model, context.arm_count
        trials = trials if model.is_social else trials.select_rows(trials.is_own)
        self._trials = trials = trials._replace(rewards=context.rewards.standardise(trials.rewards))
        self._is_own = is_own = trials.is_own
        self._records = np.asarray(Trial.create_array(len(is_own)))
        self._records["arm"], self._records["reward"] = trials.arms, trials.rewards
        self._records["is_demonstration"] = ~is_own
        self._records["is_free"] = is_own & ~trials.forced
        self._records["starts_bandit"] = np.diff(trials.bandits, prepend=-1) != 0
        self._records["own_index"] = np.cumsum(is_own) - is_own
        self._runner = self._create_runner(context)

    def _create_runner(self, context: FitContext) -> ModelRunner:
        model, fixed_values = self.model, {}
        if extension := model.extension:
            state = np.zeros((len(extension.struct._fields), self._arm_count))
            struct = extension.struct(*state)
            names = (*extension.parameters, *extension.social_parameters)
            fixed_values = {name: each.low for name, each in extension.social_parameters.items()}
        else:
            assert model.rules is not None
            state, names = np.zeros((0, self._arm_count)), _RULE_PARAMETER_NAMES
            struct = rules.RuleModel.create(model.rules, self._compute_social_counts(context))
        record, values = create_parameter_record(names)
        values[:] = [fixed_values.get(name, 0.0) for name in names]
        ranges = [(each.low, each.high, each.exponent) for each in model.parameters.values()]
        return ModelRunner(
            struct,
            state=state.ravel(),
            parameters=record,
            parameter_values=values,
            free_indices=np.array([names.index(name) for name in model.parameters], np.int64),
            ranges=np.array(ranges, float).reshape(-1, 3),
            trials=self._records,
            probabilities=np.zeros(self._arm_count),
        )

    def _compute_social_counts(self, context: FitContext) -> Float64Array:
        if not self.model.estimator:
            return np.zeros((0, self._arm_count, 2))
        estimator, trials = context.estimators[self.model.estimator], self._trials
        return np.concatenate(
            [
                compute_social_counts(trials.select_participant(index), estimator, self._arm_count)
                for index in np.unique(trials.participants)
            ]
        )

    def select_choices(self, own_mask: BoolArray | bool = True) -> ChoiceSubset:
        """`own_mask` has an entry for each of the participants' own trials."""
        trials, is_scored = self._trials, np.zeros(len(self._is_own), bool)
        is_scored[self._is_own] = own_mask
        is_scored &= ~trials.forced
        is_needed = np.isin(trials.bandits, trials.bandits[is_scored])
        records = self._records[is_needed]
        records["is_scored"] = is_scored[is_needed]
        runner = self._runner._replace(trials=records)
        objective: Objective = runner
        participants = trials.participants[is_needed]
        if self._is_interpolated:
            table = np.ascontiguousarray(self._probability_table[:, is_scored[self._is_own]])
            objective = InterpolatedLikelihood(table, runner.ranges, self._arm_count)
            participants = trials.participants[is_scored]
        has_demonstrations = bool(records["is_demonstration"].any())
        return ChoiceSubset(
            objective, participants, runner, int(is_scored.sum()), has_demonstrations
        )

    @property
    def _is_interpolated(self) -> bool:
        model_rules = self.model.rules
        return (
            model_rules is not None
            and (model_rules.learning, model_rules.choice) == (rules.COUNTS, rules.THOMPSON)
            and "perseveration" not in self.model.parameters
        )

    @functools.cached_property
    def _probability_table(self) -> Float64Array:
        """[node, own trial]: the chosen arm's probability with no lapse."""
        nodes = np.linspace(0, 1, WEIGHT_NODE_COUNT)
        points = np.column_stack([0 * nodes, nodes]) if self.model.is_social else np.zeros((1, 1))
        probabilities = np.array([self.trace(point)[0] for point in points])
        lapse = self.model.parameters["lapse"].low
        table = (probabilities - lapse / self._arm_count) / (1 - lapse)
        return np.broadcast_to(table, (WEIGHT_NODE_COUNT, table.shape[1]))

    def trace(self, point: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return each own trial's probability of the chosen arm, and its values [trial, arm]."""
        probabilities, values = np.zeros((2, len(self._is_own), self._arm_count))
        bind(ModelRunner.trace, self._runner)(point, probabilities, values)
        probabilities = probabilities[self._is_own]
        is_valid = (probabilities >= 0).all(axis=1) & (abs(probabilities.sum(axis=1) - 1) < 1e-6)
        if not is_valid.all():
            raise InvalidInput.at(
                "models",
                f"the probabilities of {self.model.name} should be non-negative and sum to 1, "
                f"but it gave {probabilities[~is_valid][0].tolist()}",
            )
        arms = self._trials.arms[self._is_own]
        return probabilities[np.arange(len(arms)), arms], values[self._is_own]

    def simulate(
        self, point: Float64Array, payoffs: Iterable[Float64Array], rng: Generator
    ) -> tuple[IntArray, Float64Array]:
        """Return the arms and rewards [simulation, own trial], with a simulation for each payoff.

        A payoff is [own trial, arm]. It is standardised, as are the returned rewards.
        """
        records, simulations = self._records.copy(), []
        simulate = bind(ModelRunner.simulate, self._runner._replace(trials=records), rng)
        for each in payoffs:
            simulate(point, each)
            simulations.append(records[self._is_own])
        stacked = np.stack(simulations)
        return stacked["arm"], stacked["reward"]
