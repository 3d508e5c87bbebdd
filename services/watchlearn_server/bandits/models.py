"""Choice models by name: their grammar, their parameters, users' models, and the default set."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from watchlearn.errors import InvalidInput
from watchlearn.models.bandits import NO_WATCHING, RANDOM_MODEL
from watchlearn.models.base import format_suggestion
from watchlearn_server.bandits import rules
from watchlearn_server.bandits.rules import Rules


@dataclass(frozen=True)
class Parameter:
    """A free parameter. The unit coordinate u has the value low + (high - low) * u ** exponent."""

    low: float
    high: float
    exponent: float = 1.0  # Above 1 for a scale, whose small values are the likely ones.
    is_unbounded: bool = False  # `high` only limits the search, so a fit there is unidentified.
    typical: tuple[float, float] | None = None  # The range that simulations sample by default.

    def __post_init__(self) -> None:
        if not (self.low < self.high and self.exponent > 0):
            raise InvalidInput(f"a parameter needs low < high and exponent > 0, but got {self}")

    def to_value(self, unit: Any) -> Any:
        return self.low + (self.high - self.low) * unit**self.exponent

    def to_unit(self, value: float) -> float:
        return float(((value - self.low) / (self.high - self.low)) ** (1 / self.exponent))


class ModelDefinition(NamedTuple):
    name: str
    parameters: dict[str, Parameter]  # The social parameters are last.
    baseline: str | None = None  # For a social model: the `no-watching` model nested in it.
    rules: Rules | None = None  # For a built-in model.
    estimator: str | None = None
    extension: Extension | None = None  # For a user's model.

    @property
    def is_social(self) -> bool:
        return self.baseline is not None

    @property
    def family(self) -> str:
        """The same for all models that differ only in the social rule."""
        return self.baseline or self.name


class Extension(NamedTuple):
    struct: Any
    parameters: dict[str, Parameter]
    social_parameters: dict[str, Parameter]


class TableFeatures(NamedTuple):
    """What decides which models suit a table."""

    arm_count: int
    is_binary: bool
    has_demonstrations: bool
    has_demonstrator_rewards: bool


EXTENSIONS: dict[str, Extension] = {}
_RATE = Parameter(0, 1, typical=(0.1, 0.6))
_COUNT_WEIGHT = Parameter(0, 8, 3, is_unbounded=True, typical=(0.25, 2))
_INVERSE_TEMPERATURE = Parameter(0, 50, 4, is_unbounded=True, typical=(1, 5))
_EXPLORATION_BONUS = Parameter(-10, 10, typical=(0, 3))
_LEARNING_PARAMETERS = {
    "counts": {},
    "rw": {"learning_rate": _RATE},
    "kalman": {
        "initial_variance": Parameter(0.001, 100, 6, is_unbounded=True, typical=(0.5, 4)),
        "drift_variance": Parameter(0, 10, 6, is_unbounded=True, typical=(0.01, 0.3)),
    },
}
_OPTION_PARAMETERS = {
    "asymmetric": {"gain_learning_rate": _RATE, "loss_learning_rate": _RATE},
    "forgetting": {"forgetting_rate": Parameter(0, 1, typical=(0.05, 0.4))},
    "counterfactual": {},
    "perseveration": {"perseveration": Parameter(-5, 5, typical=(0, 1))},
    "lapse": {"lapse": Parameter(0.001, 1, typical=(0.02, 0.4))},
}
_LEARNING_OPTIONS = {
    "counts": [],
    "rw": ["asymmetric", "forgetting", "counterfactual"],
    "kalman": ["forgetting"],
}
_CHOICE_OPTIONS = ["perseveration", "lapse"]
_LEARNING_RULES = {"counts": rules.COUNTS, "rw": rules.RESCORLA_WAGNER, "kalman": rules.KALMAN}
_CHOICE_RULES = {
    "counts": {
        "thompson": rules.THOMPSON,
        "ucb": rules.UCB,
        "ucb1": rules.UCB,
        "softmax": rules.SOFTMAX,
    },
    "rw": {"softmax": rules.SOFTMAX},
    "kalman": {"softmax": rules.SOFTMAX, "thompson": rules.THOMPSON, "ucb": rules.SOFTMAX},
}
_UCB_COEFFICIENTS = {"ucb": 0.4, "ucb1": 2**0.5}
_ESTIMATORS = ["naive", "choice-only", "choice-reward"]
_COMMON_SOCIAL_RULES = {NO_WATCHING: rules.NO_WATCHING, "observed-rewards": rules.OBSERVED_REWARDS}
_COUNT_SOCIAL_RULES = _COMMON_SOCIAL_RULES | dict.fromkeys(_ESTIMATORS, rules.ESTIMATED_COUNTS)
_VALUE_SOCIAL_RULES = _COMMON_SOCIAL_RULES | {
    "value-shaping": rules.VALUE_SHAPING,
    "meta-value-shaping": rules.META_VALUE_SHAPING,
    "decision-biasing": rules.DECISION_BIASING,
    "model-based": rules.MODEL_BASED,
}
_REWARD_SOCIAL_RULES = ("observed-rewards", "choice-reward")


def _check_word(word: str, known: Iterable[str], name: str, description: str) -> None:
    if word not in known:
        hint = format_suggestion(word, known) if known else "it has none"
        raise InvalidInput.at("models", f"in {name!r}, {word!r} is not {description}; {hint}")


def _parse_rule(
    word: str, known: Mapping[str, Sequence[str]], name: str, description: str
) -> list[str]:
    """Split `rule+option+option` into the rule and its options, in their canonical order."""
    rule, *options = word.split("+")
    _check_word(rule, known, name, description)
    for option in options:
        _check_word(option, known[rule], name, f"an option of {rule}")
    return [rule, *(option for option in known[rule] if option in options)]


def parse_model(name: str) -> ModelDefinition:
    """Parse `[LEARNING] CHOICE [SOCIAL]`. The defaults are `counts` and `no-watching`."""
    if name == RANDOM_MODEL:
        guessing = Rules(rules.RESCORLA_WAGNER, rules.NO_WATCHING, rules.SOFTMAX)
        return ModelDefinition(name, {}, rules=guessing)
    if "/" in name:
        return _find_extension(name)
    words = name.split()
    if words and words[0].split("+")[0] in _CHOICE_RULES["counts"]:
        words.insert(0, "counts")
    if len(words) not in (2, 3):
        raise InvalidInput.at(
            "models",
            f"{name!r} should be a learning rule, a choice rule and a social rule, "
            "such as 'rw softmax value-shaping'",
        )
    learning = _parse_rule(words[0], _LEARNING_OPTIONS, name, "a learning rule")
    choice_options = dict.fromkeys(_CHOICE_RULES[learning[0]], _CHOICE_OPTIONS)
    choice = _parse_rule(words[1], choice_options, name, f"a choice rule for {learning[0]}")
    social = words[2] if len(words) == 3 else NO_WATCHING
    social_rules = _COUNT_SOCIAL_RULES if learning[0] == "counts" else _VALUE_SOCIAL_RULES
    _check_word(social, social_rules, name, f"a social rule for {learning[0]}")
    is_paper_model = learning[0] == "counts" and choice[0] != "softmax"
    if is_paper_model:  # Its name omits the counts, and the lapse rate that it always has.
        choice = [word for word in choice if word != "lapse"]
    stem = "+".join(choice) if is_paper_model else f"{'+'.join(learning)} {'+'.join(choice)}"
    return ModelDefinition(
        name=f"{stem} {social}",
        parameters=_list_parameters(learning, choice + ["lapse"] * is_paper_model, social),
        baseline=None if social == NO_WATCHING else f"{stem} {NO_WATCHING}",
        rules=Rules(
            _LEARNING_RULES[learning[0]],
            social_rules[social],
            _CHOICE_RULES[learning[0]][choice[0]],
            is_counterfactual="counterfactual" in learning,
            ucb_coefficient=_UCB_COEFFICIENTS.get(choice[0], 0.0),
        ),
        estimator=social if social in _ESTIMATORS else None,
    )


def _list_parameters(learning: list[str], choice: list[str], social: str) -> dict[str, Parameter]:
    parameters = {} if "asymmetric" in learning else dict(_LEARNING_PARAMETERS[learning[0]])
    for option in learning[1:]:
        parameters |= _OPTION_PARAMETERS[option]
    if learning[0] != "counts" or choice[0] == "softmax":
        parameters["inverse_temperature"] = _INVERSE_TEMPERATURE
    if (learning[0], choice[0]) == ("kalman", "ucb"):
        parameters["exploration_bonus"] = _EXPLORATION_BONUS
    for option in choice[1:]:
        parameters |= _OPTION_PARAMETERS[option]
    if social != NO_WATCHING:
        is_count = learning[0] == "counts" or (learning[0], social) == (
            "kalman",
            "observed-rewards",
        )
        parameters["social_weight"] = _COUNT_WEIGHT if is_count else _RATE
    return parameters


def register_model(
    name: str,
    struct: type,
    parameters: dict[str, Parameter],
    social_parameters: dict[str, Parameter],
) -> None:
    if not re.fullmatch(r"[^\s,]+", name):
        raise InvalidInput(f"the model name {name!r} should have no space or comma")
    if "values" not in getattr(struct, "_fields", ()):
        raise InvalidInput(f"{name}: the struct should be a NamedTuple with a field `values`")
    for method in "compute_probabilities", "update":
        if not hasattr(struct, method):
            raise InvalidInput(f"{name}: the struct has no method `{method}`")
    if not parameters or parameters.keys() & social_parameters.keys():
        raise InvalidInput(f"{name}: `parameters` needs an entry, and none of `social_parameters`")
    EXTENSIONS[name] = Extension(struct, parameters, social_parameters)


def _find_extension(name: str) -> ModelDefinition:
    stem = name.removesuffix(f" {NO_WATCHING}")
    if stem not in EXTENSIONS:
        raise InvalidInput.at(
            "models", f"no model is registered as {stem!r}; name its module with --env-module"
        )
    extension, baseline = EXTENSIONS[stem], f"{stem} {NO_WATCHING}"
    if name == baseline or not extension.social_parameters:
        return ModelDefinition(baseline, extension.parameters, extension=extension)
    parameters = extension.parameters | extension.social_parameters
    return ModelDefinition(name, parameters, baseline, extension=extension)


def _find_missing_input(model: ModelDefinition, features: TableFeatures) -> str | None:
    if model.rules and model.rules.learning == rules.COUNTS and not features.is_binary:
        return "rewards that are successes and failures"
    if model.is_social and not features.has_demonstrations:
        return "demonstrations"
    if model.name.endswith(_REWARD_SOCIAL_RULES) and not features.has_demonstrator_rewards:
        return "the demonstrator's rewards"
    return None


def _list_default_names(features: TableFeatures, solvers: Sequence[str] | None) -> list[str]:
    # On two arms, one arm's outcome is usually taken as evidence about the other.
    stem = (
        f"rw+{'counterfactual' if features.arm_count == 2 else 'forgetting'} softmax+perseveration"
    )
    if solvers:  # A flexible asocial rival keeps a social weight from absorbing their misfit.
        return [stem, "rw softmax+perseveration"]
    social_rules = ["value-shaping", "decision-biasing", "model-based", "observed-rewards"]
    names = [stem, *(f"{stem} {social}" for social in social_rules), "rw softmax+perseveration"]
    if not features.has_demonstrations:
        names += ["rw softmax", "rw+asymmetric softmax+perseveration"]
    if not features.is_binary:
        return [*names, "kalman ucb+perseveration"]
    return [*names, *_list_solver_names("thompson")]


def _list_solver_names(solver: str) -> list[str]:
    return [f"{solver} {social}" for social in (NO_WATCHING, *_ESTIMATORS)]


def select_models(
    names: Sequence[str] | None, solvers: Sequence[str] | None, features: TableFeatures
) -> list[str]:
    """Return canonical names, with `random` first and each social model after its baseline."""
    required = [parse_model(name) for name in (*(names or ()), *(solvers or ()))]
    for model in required:
        if missing := _find_missing_input(model, features):
            raise InvalidInput.at("models", f"{model.name} needs {missing}; this table has none")
    optional = [name for solver in solvers or () for name in _list_solver_names(solver)]
    if not names:
        optional += _list_default_names(features, solvers)
    applicable = [m for m in map(parse_model, optional) if not _find_missing_input(m, features)]
    selected = [name for m in required + applicable for name in (m.baseline, m.name) if name]
    return list(dict.fromkeys([RANDOM_MODEL, *selected]))
