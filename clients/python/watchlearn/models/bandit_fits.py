"""The parts of a `bandit-fit` result. A field with a default is absent from early results."""

from typing import Any, Literal

from pydantic import BaseModel, model_validator

from watchlearn.models.bandits import NO_WATCHING, RANDOM_MODEL
from watchlearn.models.statistics import Estimate

Criterion = Literal["aic", "bic", "held-out"]


def is_social(model: str) -> bool:
    return model != RANDOM_MODEL and not model.endswith(NO_WATCHING)


class Parameters(BaseModel):
    """A maximum-likelihood fit to all of a participant's choices, or to one condition's."""

    trials: int
    log_likelihood: float
    lapse: float
    social_weight: float | None
    """None if the model ignores demonstrations, or there were none."""
    parameters: dict[str, float] = {}
    """Every fitted parameter, by name."""
    unidentified: list[str] = []
    """The parameters that these choices do not constrain."""
    aic: float | None = None
    bic: float | None = None

    @model_validator(mode="after")
    def _fill_parameters(self) -> "Parameters":
        if "parameters" not in self.model_fields_set:
            values = {"lapse": self.lapse, "social_weight": self.social_weight}
            self.parameters = {name: value for name, value in values.items() if value is not None}
        return self

    def to_row(self) -> dict[str, Any]:
        nested_fields = {"parameters", "simulated", "conditions", "hierarchical"}
        row = self.model_dump(exclude=nested_fields) | self.parameters
        return row | {"unidentified": " ".join(self.unidentified)}


class ChoiceStatistics(BaseModel):
    reward_rate: float | None
    """The mean reward, on a scale from the table's lowest (0) to its highest (1)."""
    switch_rate: float | None
    """The fraction of choices that differ from the previous choice on the same bandit."""
    copy_rate: float | None
    """The fraction of choices that match the last demonstrated arm on the same bandit."""


class ModelFit(Parameters):
    bic: float
    held_out_log_likelihood: float | None = None
    simulated: ChoiceStatistics
    conditions: dict[str, Parameters] = {}
    hierarchical: dict[str, Estimate] = {}
    """Each parameter's posterior median and 95% interval."""


class ParticipantFit(BaseModel):
    participant: str
    missed: int
    observed: ChoiceStatistics
    best: str
    models: dict[str, ModelFit]


class Contrast(BaseModel):
    """A t-test of one parameter between the conditions `a` and `b`."""

    parameter: str
    a: str
    b: str
    difference: Estimate
    """a - b"""
    is_paired: bool
    participant_count: int
    p: float | None
    p_adjusted: float | None = None
    """After Benjamini-Hochberg correction over the model's contrasts of this parameter."""


class PopulationEstimate(BaseModel):
    """The hierarchical model's posterior for one parameter."""

    median: Estimate
    """The parameter of the population's median participant."""
    deviation: Estimate
    """The standard deviation between participants, on the latent normal scale."""
    r_hat: float
    """The largest split R-hat of these two and of the participants' average."""


class GroupFit(BaseModel):
    model: str
    bic: float
    """Summed over the participants, as are `aic` and `held_out_log_likelihood`."""
    aic: float | None = None
    held_out_log_likelihood: float | None = None
    best_for: int
    bic_behind: Estimate
    """The mean BIC difference per participant from the group's best model."""
    lapse: Estimate
    social_weight: Estimate
    conditions: dict[str, tuple[Estimate, Estimate]] = {}
    """The lapse rate and the social weight."""
    parameters: dict[str, Estimate] = {}
    """Means over the participants for whom the parameter is identified."""
    unidentified: dict[str, int] = {}
    """The number of participants that each mean excludes."""
    population: dict[str, PopulationEstimate] = {}
    condition_parameters: dict[str, dict[str, Estimate]] = {}
    contrasts: list[Contrast] = []

    @model_validator(mode="after")
    def _fill_parameters(self) -> "GroupFit":
        if "parameters" not in self.model_fields_set:
            names = ["lapse", "social_weight"] if is_social(self.model) else ["lapse"]
            self.parameters = {name: getattr(self, name) for name in names}
            self.condition_parameters = {
                condition: dict(zip(names, estimates, strict=False))
                for condition, estimates in self.conditions.items()
            }
        return self


class ModelSupport(BaseModel):
    frequency: float
    """The expected fraction of the population that follows the model."""
    exceedance: float
    """The probability that the model is the most frequent one."""
    protected_exceedance: float
    """The same, allowing for the possibility that all models are equally frequent."""


class ModelSelection(BaseModel):
    """Random-effects model selection, with the evidence approximated by `criterion`."""

    condition: str | None
    """None for all trials."""
    criterion: Criterion
    models: dict[str, ModelSupport]
    social_rules: dict[str, ModelSupport]
    """The same selection among families of models that share a social rule, if any is social."""
    nested: dict[str, ModelSupport] = {}
    """The selection among the group's best model and those that differ only in the social rule."""


class TableReading(BaseModel):
    arms: list[str]
    unused_columns: list[str]
    reward_centre: float
    reward_scale: float
    """Models see (reward - reward_centre) / reward_scale."""


class Trialwise(BaseModel):
    """One participant's choices under one model, by column. Values are in the rewards' units."""

    participant: str
    model: str
    row: list[int]
    """The row's number in the file."""
    bandit: list[str]
    arm: list[int]
    """An index into `reading.arms`."""
    reward: list[float | None]
    log_likelihood: list[float | None]
    """None for a forced trial."""
    prediction_error: list[float | None]
    values: list[list[float]]
    """[trial][arm], before the choice."""

    def to_rows(self, arms: list[str]) -> list[dict[str, Any]]:
        columns = self.model_dump(exclude={"participant", "model", "values"})
        return [
            {"participant": self.participant, "model": self.model}
            | {name: column[i] for name, column in columns.items()}
            | {"arm": arms[self.arm[i]]}
            | {f"value_{arm}": value for arm, value in zip(arms, values, strict=True)}
            for i, values in enumerate(self.values)
        ]
