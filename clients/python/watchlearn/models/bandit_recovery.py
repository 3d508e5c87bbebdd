"""Simulated participants, and what fits recover of their models and parameters."""

from typing import Any

from pydantic import BaseModel

from watchlearn.models.bandit_fits import Parameters


class SimulatedParticipant(BaseModel):
    participant: str
    model: str
    parameters: dict[str, float]
    trials: dict[str, list[Any]]
    """The trial table, by column."""
    fits: dict[str, Parameters] = {}

    def list_trials(self) -> list[dict[str, Any]]:
        return [
            {"participant": self.participant, **dict(zip(self.trials, cells, strict=True))}
            for cells in zip(*self.trials.values(), strict=True)
        ]

    def to_row(self) -> dict[str, Any]:
        """The true parameters, beside those fitted under the true model."""
        row: dict[str, Any] = {"participant": self.participant, "model": self.model}
        if self.fits:
            row["best"] = min(self.fits, key=lambda model: self.fits[model].bic or 0)
            fitted = self.fits[self.model].parameters
            row |= {f"fitted_{name}": value for name, value in fitted.items()}
        return row | self.parameters


class ParameterRecovery(BaseModel):
    r: float | None
    """Spearman's correlation of true and fitted values. None if either is constant."""
    median_error: float
    """The median of fitted - true."""
    median_absolute_error: float
    unidentified: int


class ModelRecovery(BaseModel):
    """The results for the participants that one model generated."""

    best_counts: dict[str, int]
    """The number of them for whom each model has the lowest BIC."""
    parameters: dict[str, ParameterRecovery]
    power: dict[int, float]
    """By sample size: the fraction of studies that select the model, by protected exceedance."""


class Recovery(BaseModel):
    models: dict[str, ModelRecovery]
