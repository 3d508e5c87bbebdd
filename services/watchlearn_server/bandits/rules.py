"""The built-in choice models: a learning rule, a social rule and a choice rule, in one struct.

The rules are selected at run time, so that every combination shares one compiled kernel. Rewards
and values are standardised: a success is 1, a failure is -1, and values start at 0.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

from watchlearn_server.bandits.likelihood import Trial
from watchlearn_server.bandits.solvers import Float64Array, ThompsonSampling, Ucb
from watchlearn_server.jit import Record, copy_into, inline, jit_struct

COUNTS, RESCORLA_WAGNER, KALMAN = range(3)
SOFTMAX, THOMPSON, UCB = range(3)
(
    NO_WATCHING,
    ESTIMATED_COUNTS,
    OBSERVED_REWARDS,
    VALUE_SHAPING,
    META_VALUE_SHAPING,
    DECISION_BIASING,
    MODEL_BASED,
) = range(7)
BIASING_RULES = (DECISION_BIASING, MODEL_BASED)  # They bias a choice, and leave the values.
NO_ARM = -1
DEMONSTRATOR_MODEL_RATE = 0.1  # Of model-based imitation, as Najar and others (2020) fix it.
MAX_LOG_ODDS = 700.0  # The exponential overflows at 710.
QUANTILE_COUNT = 64  # Quadrature points for Gaussian Thompson sampling on more than two arms.


class RuleParameters(Record):
    """The parameters of all rules. One that a model does not fit is 0, which has no effect."""

    learning_rate: float
    gain_learning_rate: float
    loss_learning_rate: float
    forgetting_rate: float
    initial_variance: float
    drift_variance: float
    inverse_temperature: float
    exploration_bonus: float
    perseveration: float
    lapse: float
    social_weight: float


class Rules(NamedTuple):
    learning: int
    social: int
    choice: int
    is_counterfactual: bool = False
    ucb_coefficient: float = 0.0


class ModelState(Record):
    last_arm: int
    social_index: int  # The current row of `social_counts`.
    imitation_rate: float  # Of meta value shaping.


@inline
def apply_delta_rule(values: Float64Array, arm: int, target: float, rate: float) -> None:
    """Move `values[arm]` toward `target`, and the others toward equal shares of `-target`."""
    value = values[arm]
    if len(values) == 2:  # Starting a loop would cost more than the arithmetic.
        values[1 - arm] += rate * (-target - values[1 - arm])
    else:
        other_target = -target / (len(values) - 1)
        for i in range(len(values)):
            values[i] += rate * (other_target - values[i])
    values[arm] = value + rate * (target - value)


@inline
def find_maximum(values: Float64Array) -> float:
    maximum = values[0]
    for i in range(1, len(values)):
        maximum = max(maximum, values[i])
    return float(maximum)


@inline
def normalise(weights: Float64Array) -> None:
    total = 0.0
    for i in range(len(weights)):
        total += weights[i]
    for i in range(len(weights)):
        weights[i] /= total


@inline
def apply_softmax(logits: Float64Array) -> None:
    """Replace `logits` with their softmax probabilities."""
    if len(logits) == 2:
        odds = math.exp(min(logits[1] - logits[0], MAX_LOG_ODDS))
        logits[0] = 1 / (1 + odds)
        logits[1] = odds * logits[0]
        return
    maximum = find_maximum(logits)
    for i in range(len(logits)):
        logits[i] = math.exp(logits[i] - maximum)
    normalise(logits)


@inline
def _compute_normal_cdf(z: float) -> float:
    return 0.5 * math.erfc(-z / math.sqrt(2))


@jit_struct
class RuleModel(NamedTuple):
    rules: Rules
    values: Float64Array
    decision_values: Float64Array  # `values`, with the social rule's bias on the next choice.
    demonstrator_values: Float64Array
    variances: Float64Array  # Of the Kalman filter, in units of the observation noise's.
    own_counts: Float64Array  # [arm, (successes, failures)]
    weighted_counts: Float64Array
    social_counts: Float64Array  # [1 + own trial, arm, 2]: an estimator's. Row 0 is zero.
    memory: ModelState
    thompson: ThompsonSampling
    ucb: Ucb
    normal_quantiles: Float64Array

    @staticmethod
    def create(rules: Rules, social_counts: Float64Array) -> RuleModel:
        """`social_counts` is [own trial, arm, 2], and has no rows unless the rules use it."""
        arm_count = social_counts.shape[1]
        values = np.zeros(arm_count)
        return RuleModel(
            rules,
            values,
            decision_values=values.copy() if rules.social in BIASING_RULES else values,
            demonstrator_values=np.zeros(arm_count),
            variances=np.zeros(arm_count),
            own_counts=np.zeros((arm_count, 2)),
            weighted_counts=np.zeros((arm_count, 2)),
            social_counts=np.pad(social_counts, ((1, 1), (0, 0), (0, 0))),
            memory=ModelState(last_arm=NO_ARM, social_index=0, imitation_rate=0.0),
            thompson=ThompsonSampling.create(arm_count),
            # Warm-up passes end at the first demonstration, so they would break the nesting.
            ucb=Ucb(rules.ucb_coefficient, 0, np.zeros(arm_count)),
            normal_quantiles=scipy.special.ndtri(
                (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
            ),
        )

    def reset(self, parameters: RuleParameters) -> None:
        self.memory.last_arm, self.memory.social_index, self.memory.imitation_rate = NO_ARM, 0, 0.0
        for arm in range(len(self.values)):
            self.values[arm] = self.decision_values[arm] = self.demonstrator_values[arm] = 0.0
            self.own_counts[arm, 0] = self.own_counts[arm, 1] = 0.0
            self.variances[arm] = parameters.initial_variance

    def update(self, parameters: RuleParameters, trial: Trial) -> None:
        if trial.is_demonstration:
            self.observe_demonstration(parameters, trial)
        else:
            self.learn_outcome(parameters, trial)
            self.memory.last_arm = trial.arm
            if self.rules.social in BIASING_RULES:
                copy_into(self.values, self.decision_values)

    # Learning rules

    def learn_outcome(self, parameters: RuleParameters, trial: Trial) -> None:
        weight = 1.0
        if self.rules.learning == RESCORLA_WAGNER:
            is_gain = trial.reward > self.values[trial.arm]
            weight = parameters.learning_rate + (
                parameters.gain_learning_rate if is_gain else parameters.loss_learning_rate
            )
        self.learn_reward(trial.arm, trial.reward, weight)
        if parameters.forgetting_rate > 0:
            for arm in range(len(self.values)):
                if arm != trial.arm:
                    self.values[arm] *= 1 - parameters.forgetting_rate
        if self.rules.learning == KALMAN:
            for arm in range(len(self.values)):
                self.variances[arm] += parameters.drift_variance

    def learn_reward(self, arm: int, reward: float, weight: float) -> None:
        """`weight` is a learning rate, or the number of observations that `reward` counts as."""
        if math.isnan(reward):
            return
        if self.rules.learning == COUNTS:
            self.own_counts[arm, 0 if reward > 0 else 1] += weight
            return
        rate = weight
        if self.rules.learning == KALMAN:
            rate = weight * self.variances[arm] / (weight * self.variances[arm] + 1)
            self.variances[arm] *= 1 - rate
        if self.rules.is_counterfactual:
            apply_delta_rule(self.values, arm, reward, rate)
        else:
            self.values[arm] += rate * (reward - self.values[arm])

    # Social rules

    def observe_demonstration(self, parameters: RuleParameters, trial: Trial) -> None:
        social, memory, weight = self.rules.social, self.memory, parameters.social_weight
        if social == ESTIMATED_COUNTS:
            memory.social_index = 1 + trial.own_index
        elif social == OBSERVED_REWARDS:
            self.learn_reward(trial.arm, trial.reward, weight)
        elif social == VALUE_SHAPING:
            apply_delta_rule(self.values, trial.arm, 1.0, weight)
        elif social == META_VALUE_SHAPING:
            if memory.last_arm != NO_ARM:
                agreement = 1.0 if self.values[trial.arm] >= find_maximum(self.values) else 0.0
                memory.imitation_rate += weight * (agreement - memory.imitation_rate)
            apply_delta_rule(self.values, trial.arm, 1.0, memory.imitation_rate)
        elif social == DECISION_BIASING:
            apply_delta_rule(self.decision_values, trial.arm, 1.0, weight)
        elif social == MODEL_BASED:
            apply_delta_rule(self.demonstrator_values, trial.arm, 1.0, DEMONSTRATOR_MODEL_RATE)

    def bias_toward_demonstrator(self, weight: float) -> None:
        best_arm, best_value = NO_ARM, 0.0  # All values are 0 until the first demonstration.
        for arm in range(len(self.values)):
            if self.demonstrator_values[arm] > best_value:
                best_arm, best_value = arm, self.demonstrator_values[arm]
        if best_arm != NO_ARM:
            copy_into(self.values, self.decision_values)
            apply_delta_rule(self.decision_values, best_arm, 1.0, weight)

    def add_social_counts(self, weight: float) -> None:
        """Weight the estimated counts, and set the values to the posterior means."""
        index = self.memory.social_index
        for arm in range(len(self.values)):
            self.weighted_counts[arm, 0] = weight * self.social_counts[index, arm, 0]
            self.weighted_counts[arm, 1] = weight * self.social_counts[index, arm, 1]
            successes = self.own_counts[arm, 0] + self.weighted_counts[arm, 0]
            failures = self.own_counts[arm, 1] + self.weighted_counts[arm, 1]
            mean = (successes - failures) / (2 + successes + failures)
            self.values[arm] = mean

    # Choice rules

    def compute_probabilities(self, parameters: RuleParameters, out: Float64Array) -> None:
        rules, last_arm = self.rules, self.memory.last_arm
        if rules.learning == COUNTS:
            self.add_social_counts(parameters.social_weight)
        elif rules.social == MODEL_BASED:
            self.bias_toward_demonstrator(parameters.social_weight)
        if rules.choice == SOFTMAX:
            self.compute_softmax(parameters, out)
        elif rules.choice == UCB:
            self.ucb.compute_probabilities(self.own_counts, self.weighted_counts, out)
        elif rules.learning == COUNTS:
            self.thompson.compute_probabilities(self.own_counts, self.weighted_counts, out)
        else:
            self.compute_gaussian_thompson(parameters.inverse_temperature, out)
        if parameters.lapse > 0:
            for arm in range(len(out)):
                out[arm] += parameters.lapse * (1 / len(out) - out[arm])
        if rules.choice != SOFTMAX and parameters.perseveration != 0 and last_arm != NO_ARM:
            out[last_arm] *= math.exp(parameters.perseveration)
            normalise(out)

    def compute_softmax(self, parameters: RuleParameters, out: Float64Array) -> None:
        for arm in range(len(out)):
            out[arm] = parameters.inverse_temperature * self.decision_values[arm]
        if parameters.exploration_bonus != 0:
            for arm in range(len(out)):
                out[arm] += parameters.exploration_bonus * math.sqrt(self.variances[arm])
        if self.memory.last_arm != NO_ARM:
            out[self.memory.last_arm] += parameters.perseveration
        apply_softmax(out)

    def compute_gaussian_thompson(self, scale: float, out: Float64Array) -> None:
        """The probability that each arm has the highest sample of N(scale * value, variance)."""
        values, variances = self.decision_values, self.variances
        if len(out) == 2:
            z = scale * (values[0] - values[1]) / math.sqrt(variances[0] + variances[1])
            out[0], out[1] = _compute_normal_cdf(z), _compute_normal_cdf(-z)
            return
        for arm in range(len(out)):
            out[arm] = 0.0
            for quantile in self.normal_quantiles:
                sample, probability = scale * values[arm] + quantile * variances[arm] ** 0.5, 1.0
                for other in range(len(out)):
                    if other != arm:
                        z = (sample - scale * values[other]) / math.sqrt(variances[other])
                        probability *= _compute_normal_cdf(z)
                out[arm] += probability
        normalise(out)
