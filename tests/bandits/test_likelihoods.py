"""The compiled models against a slow implementation of the equations in docs/bandit-models.md."""

import itertools
import math

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import integrate, optimize, special, stats

import watchlearn
from watchlearn_server.bandits.estimators import Estimator
from watchlearn_server.bandits.fitting import Fitter, convert_point, convert_values
from watchlearn_server.bandits.hierarchy import Hierarchy
from watchlearn_server.bandits.likelihood import evaluate_points
from watchlearn_server.bandits.model_trials import FitContext, ModelTrials, RewardScale
from watchlearn_server.bandits.models import TableFeatures, parse_model, select_models
from watchlearn_server.bandits.sampler import LINK_SLOPE
from watchlearn_server.bandits.social_counts import compute_social_counts, create_training_config
from watchlearn_server.bandits.trials import OWN_TRIAL, Trials
from watchlearn_server.jit import Generator, bind

VALUE_RULES = [
    "no-watching",
    "value-shaping",
    "meta-value-shaping",
    "decision-biasing",
    "model-based",
    "observed-rewards",
]
VALUE_STEMS = [
    "rw softmax",
    "rw+counterfactual softmax+perseveration",
    "rw+asymmetric+forgetting softmax+perseveration+lapse",
    "kalman+forgetting ucb",
]
COUNT_STEMS = ["ucb", "ucb1+perseveration", "counts softmax"]
CLOSED_FORM_MODELS = [
    *map(" ".join, itertools.product(VALUE_STEMS, VALUE_RULES)),
    *map(" ".join, itertools.product(COUNT_STEMS, ["no-watching", "naive", "observed-rewards"])),
]


def create_trials(arm_count, row_count=60, seed=0):
    rng, zeros = np.random.default_rng(seed), np.zeros(row_count, np.int64)
    return Trials(
        participants=zeros,
        bandits=np.arange(row_count) * 3 // row_count,
        choosers=rng.choice([OWN_TRIAL, 0], row_count),
        arms=rng.integers(arm_count, size=row_count),
        rewards=rng.choice([1, -1, np.nan], row_count, p=[0.45, 0.45, 0.1]),
        conditions=zeros,
        forced=rng.random(row_count) < 0.1,
        row_numbers=np.arange(row_count),
    )


def bind_model(name, trials, arm_count):
    model = parse_model(name)
    scale = RewardScale.from_rewards(trials.rewards)
    context = FitContext([model], scale, create_training_config(trials, arm_count))
    return ModelTrials(model, trials, context)


def move(values, arm, target, rate):
    targets = np.where(np.arange(len(values)) == arm, target, -target / (len(values) - 1))
    return values + rate * (targets - values)


def compute_thompson_probabilities(distributions, low, high):
    x = np.linspace(low, high, 4001)
    cdfs = np.array([each.cdf(x) for each in distributions])
    return np.array(
        [
            integrate.simpson(each.pdf(x) * np.delete(cdfs, arm, axis=0).prod(axis=0), x=x)
            for arm, each in enumerate(distributions)
        ]
    )


class ReferenceModel:
    def __init__(self, name, parameters, arm_count):
        self.words, self.parameters = set(name.replace("+", " ").split()), parameters
        self.values, self.biased, self.inferred = np.zeros((3, arm_count))
        self.variances = np.full(arm_count, parameters.get("initial_variance", 0))
        self.counts = np.zeros((arm_count, 2))
        self.last_arm, self.meta_rate, self.has_watched = None, 0, False
        self.has_counts = not self.words & {"rw", "kalman"}

    def learn(self, arm, reward, weight):
        if math.isnan(reward):
            return
        self.counts[arm, int(reward < 0)] += weight
        rate = weight
        if "kalman" in self.words:
            rate = self.variances[arm] / (self.variances[arm] + 1 / weight)
            self.variances[arm] *= 1 - rate
        if "counterfactual" in self.words:
            self.values = move(self.values, arm, reward, rate)
        else:
            self.values[arm] += rate * (reward - self.values[arm])

    def observe_own(self, arm, reward):
        rate_name = "gain_learning_rate" if reward > self.values[arm] else "loss_learning_rate"
        rate = self.parameters.get(rate_name, self.parameters.get("learning_rate", 1))
        self.learn(arm, reward, rate)
        self.values[np.arange(len(self.values)) != arm] *= 1 - self.parameters.get(
            "forgetting_rate", 0
        )
        self.variances = self.variances + self.parameters.get("drift_variance", 0)
        self.last_arm, self.biased = arm, self.values.copy()

    def observe_other(self, arm, reward):
        weight, self.has_watched = self.parameters.get("social_weight"), True
        self.inferred = move(self.inferred, arm, 1, 0.1)
        if "naive" in self.words:
            self.learn(arm, np.nan_to_num(reward, nan=1), weight)
        if "observed-rewards" in self.words:
            self.learn(arm, reward, weight)
        if "value-shaping" in self.words:
            self.values = move(self.values, arm, 1, weight)
        if "decision-biasing" in self.words:
            self.biased = move(self.biased, arm, 1, weight)
        if "meta-value-shaping" in self.words:
            if self.last_arm is not None:
                self.meta_rate += weight * (
                    (self.values[arm] == self.values.max()) - self.meta_rate
                )
            self.values = move(self.values, arm, 1, self.meta_rate)

    def get_decision_values(self):
        if self.has_counts:
            return 2 * (1 + self.counts[:, 0]) / (2 + self.counts.sum(axis=1)) - 1
        if "model-based" in self.words and self.has_watched:
            return move(self.values, self.inferred.argmax(), 1, self.parameters["social_weight"])
        return self.biased if "decision-biasing" in self.words else self.values

    def get_ucb_probabilities(self):
        pulls, coefficient = self.counts.sum(axis=1), 2**0.5 if "ucb1" in self.words else 0.4
        log_total = math.log(max(pulls.sum(), 1))
        indices = [
            successes / n + coefficient * math.sqrt(log_total / n) if n else math.inf
            for successes, n in zip(self.counts[:, 0], pulls, strict=True)
        ]
        is_best = np.isclose(indices, max(indices), rtol=0, atol=1e-12)
        return is_best / is_best.sum()

    def get_probabilities(self):
        lapse, values = self.parameters.get("lapse", 0), self.get_decision_values()
        values = self.parameters.get("inverse_temperature", 0) * values
        bonus = self.parameters.get("perseveration", 0) * (np.arange(len(values)) == self.last_arm)
        if "thompson" in self.words and self.has_counts:
            posteriors = [stats.beta(*(1 + counts)) for counts in self.counts]
            probabilities = compute_thompson_probabilities(posteriors, 0, 1)
        elif "thompson" in self.words:
            posteriors = list(map(stats.norm, values, self.variances**0.5, strict=True))
            probabilities = compute_thompson_probabilities(posteriors, -15, 15)
        elif self.has_counts and "softmax" not in self.words:
            probabilities = self.get_ucb_probabilities()
        else:
            exploration = self.parameters.get("exploration_bonus", 0) * self.variances**0.5
            probabilities, bonus = special.softmax(values + exploration + bonus), 0
        probabilities = ((1 - lapse) * probabilities + lapse / len(values)) * np.exp(bonus)
        return probabilities / probabilities.sum()


def list_reference_probabilities(name, parameters, trials, arm_count):
    probabilities = []
    for bandit in np.unique(trials.bandits):
        model, rows = ReferenceModel(name, parameters, arm_count), trials.bandits == bandit
        for is_own, arm, reward in zip(
            trials.is_own[rows], trials.arms[rows], trials.rewards[rows], strict=True
        ):
            if is_own:
                probabilities.append(model.get_probabilities()[arm])
            (model.observe_own if is_own else model.observe_other)(arm, reward)
    return np.array(probabilities)


@pytest.mark.parametrize("arm_count", [2, 3])
@pytest.mark.parametrize("name", CLOSED_FORM_MODELS)
def test_likelihood_matches_the_reference(name, arm_count):
    trials = create_trials(arm_count)
    data = bind_model(name, trials, arm_count)
    point = np.random.default_rng(1).uniform(0.3, 0.7, len(data.model.parameters))
    expected = list_reference_probabilities(
        name, convert_point(data.model, point), trials, arm_count
    )
    assert data.trace(point)[0] == approx(expected, rel=1e-9)
    is_free = ~trials.forced[trials.is_own]
    assert data.select_choices().compute_log_likelihood(point) == approx(
        np.log(expected[is_free]).sum()
    )


@pytest.mark.parametrize("arm_count", [2, 3])
@pytest.mark.parametrize("name", ["thompson naive", "kalman thompson value-shaping"])
def test_thompson_likelihood_matches_numerical_integration(name, arm_count):
    trials = create_trials(arm_count, row_count=30)
    data = bind_model(name, trials, arm_count)
    point = np.full(len(data.model.parameters), 0.45)
    expected = list_reference_probabilities(
        name, convert_point(data.model, point), trials, arm_count
    )
    assert data.trace(point)[0] == approx(expected, abs=0.003)


@pytest.mark.parametrize("point", [(0.1, 0), (0.02, 0.21), (0.5, 0.77), (0.3, 1)])
def test_interpolated_likelihood_matches_the_exact_one(point):
    subset = bind_model("thompson naive", create_trials(3), 3).select_choices()
    interpolated = subset.objective.compute_log_likelihood(point, 0, subset.choice_count)
    assert interpolated == approx(subset.compute_log_likelihood(np.array(point, float)), abs=0.01)


@pytest.mark.parametrize("name", [n for n in CLOSED_FORM_MODELS if not n.endswith("no-watching")])
def test_a_social_weight_of_zero_gives_the_baseline(name):
    trials = create_trials(3)
    social = bind_model(name, trials, 3)
    baseline = bind_model(social.model.baseline, trials, 3)
    point = np.full(len(baseline.model.parameters), 0.4)
    assert social.trace(np.append(point, 0))[0] == approx(baseline.trace(point)[0])


def test_log_likelihood_matches_closed_form():
    """The prior is uniform. The repeated arm is then Beta(2, 1), selected with probability 2/3."""
    bandits = np.arange(5).repeat(2)
    trials = create_trials(2, 10)._replace(
        bandits=bandits,
        choosers=np.full(10, OWN_TRIAL),
        arms=bandits % 2,
        rewards=np.ones(10),
        forced=np.zeros(10, bool),
    )
    fit = Fitter(bind_model("thompson", trials, 2), 2, restarts=2, seed=0).fit().summary
    assert (fit.trials, fit.lapse, fit.social_weight) == (10, approx(0.001, abs=1e-4), None)
    assert fit.log_likelihood == approx(5 * math.log(1 / 2 * 2 / 3), abs=0.005)
    assert fit.bic == approx(math.log(10) - 2 * fit.log_likelihood)
    assert fit.aic == approx(2 - 2 * fit.log_likelihood)
    random = Fitter(bind_model("random", trials, 2), 2, restarts=2, seed=0)
    assert random.fit().summary.bic == approx(20 * math.log(2))
    assert random.cross_validate(bandits) == approx(-10 * math.log(2))


def simulate_trials(name, parameters, seed):
    trials = create_trials(2, row_count=600, seed=seed)._replace(forced=np.zeros(600, bool))
    data, is_own = bind_model(name, trials, 2), trials.is_own
    payoffs = np.where(
        np.random.default_rng(seed).random((is_own.sum(), 2)) < [0.6, 0.4], 1.0, -1.0
    )
    point = convert_values(data.model, parameters)
    (arms,), (rewards,) = data.simulate(point, [payoffs], Generator.from_labels(seed))
    trials.arms[is_own], trials.rewards[is_own] = arms, rewards
    return trials


@pytest.mark.parametrize("seed", range(3))
def test_maximum_is_as_high_as_scipys_global_search(seed):
    name = "rw softmax+perseveration value-shaping"
    truth = {
        "learning_rate": 0.3,
        "inverse_temperature": 2,
        "perseveration": 0.5,
        "social_weight": 0.3,
    }
    data = bind_model(name, simulate_trials(name, truth, seed), 2)
    fit, subset = Fitter(data, 2, restarts=5, seed=0).fit().summary, data.select_choices()
    search = optimize.differential_evolution(
        lambda point: -subset.compute_log_likelihood(point), [(0, 1)] * 4, popsize=8, rng=0
    )
    assert fit.log_likelihood >= -search.fun - 0.001
    assert fit.parameters == approx(truth, rel=0.6, abs=0.3)


def test_hierarchical_posterior_matches_importance_sampling():
    """With two participants and few choices, draws from the prior can be reweighted."""
    name, draw_count, rng = "rw softmax", 100_000, np.random.default_rng(0)
    trials = simulate_trials(name, {"learning_rate": 0.4, "inverse_temperature": 3}, seed=0)
    trials = trials.select_rows(np.r_[0:40, 200:240])._replace(participants=np.arange(80) // 40)
    means, deviations = rng.normal(size=(draw_count, 2)), abs(rng.normal(size=(draw_count, 2)))
    latents = rng.normal(means, deviations, (2, draw_count, 2))
    log_likelihoods = np.zeros((2, draw_count))
    for index in range(2):
        subset = bind_model(name, trials.select_participant(index), 2).select_choices()
        points = special.expit(LINK_SLOPE * latents[index])
        bind(evaluate_points, subset.objective)(points, subset.choice_count, log_likelihoods[index])
    samples = np.stack([*latents, means, deviations], axis=1)
    weights = special.softmax(log_likelihoods.sum(axis=0))
    expected_mean = np.average(samples, axis=0, weights=weights)
    expected_variance = np.average((samples - expected_mean) ** 2, axis=0, weights=weights)

    chains = []
    for seed in range(8):  # One run's means have a standard error of 0.06.
        hierarchy = Hierarchy(bind_model(name, trials, 2), 2, seed)
        list(hierarchy.run())
        chains.extend(hierarchy.get_draws())
    draws = np.concatenate(chains)
    assert draws.mean(axis=0) == approx(expected_mean, abs=0.1)
    assert draws.std(axis=0) == approx(expected_variance**0.5, rel=0.15)


def test_social_counts_use_only_earlier_demonstrations_on_the_same_bandit():
    trials = create_trials(2, 5)._replace(
        bandits=np.array([0, 0, 0, 0, 1]),
        choosers=np.array([-1, 0, -1, 0, -1]),
        arms=np.array([0, 1, 0, 0, 0]),
        rewards=np.array([-1.0, -1, -1, 1, -1]),
    )
    estimator = Estimator("naive", create_training_config(trials, 2))
    expected = [[[0, 0], [0, 0]], [[0, 0], [0, 1]], [[0, 0], [0, 0]]]
    assert compute_social_counts(trials, estimator, 2).tolist() == expected


@pytest.mark.parametrize("flags", list(itertools.product([True, False], repeat=3)))
@pytest.mark.parametrize("arm_count", [2, 4])
def test_default_set_nests_each_social_model(arm_count, flags):
    features = TableFeatures(arm_count, *flags)
    names = select_models(None, None, features)
    models = list(map(parse_model, names))
    assert 5 <= len(models) <= 11
    assert any(model.is_social for model in models) == features.has_demonstrations
    assert all(names.index(m.baseline) < names.index(m.name) for m in models if m.is_social)
    assert select_models(names, None, features) == names


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("rw softmax value-shapng", "did you mean value-shaping"),
        ("rw thompson", "not a choice rule for rw"),
        ("rw+forgeting softmax", "did you mean forgetting"),
        ("rw", "a learning rule, a choice rule and a social rule"),
        ("thompson", "needs rewards that are successes and failures"),
        ("rw softmax observed-rewards", "needs the demonstrator's rewards"),
        ("lab/unknown", "--env-module"),
    ],
)
def test_invalid_model_names_the_cause(name, expected_message):
    with pytest.raises(watchlearn.InvalidInput, match=expected_message):
        select_models([name], None, TableFeatures(2, False, True, False))
