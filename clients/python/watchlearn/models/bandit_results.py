"""Results of `bandit` and `bandit-fit` jobs."""

from typing import Any, Literal

from pydantic import BaseModel

from watchlearn.models import bandit_tables
from watchlearn.models.bandit_fits import (
    GroupFit,
    ModelSelection,
    ParticipantFit,
    TableReading,
    Trialwise,
)
from watchlearn.models.bandit_recovery import Recovery, SimulatedParticipant
from watchlearn.models.bandits import BanditFitSpec, BanditSpec
from watchlearn.models.job_result import JobResult, Table

MEASURES = ("reward", "position_variance", "entropy_bits")


class Cell(BaseModel):
    """Means over the simulated games of one block, teacher and game position."""

    block: str
    teacher: str
    game: str
    reward: float
    position_variance: float
    """The variance of the chosen arm indices. The paper calls this entropy."""
    entropy_bits: float
    intervals: dict[str, tuple[float, float]]


class Agreement(BaseModel):
    r: float | None
    p: float | None
    rmse: float


class BanditModel(BaseModel):
    solver: str
    estimator: str
    cells: list[Cell]
    humans: dict[str, Agreement] = {}
    """Agreement with the paper's participant means, per measure. Empty for other designs."""

    @property
    def name(self) -> str:
        return f"{self.solver} {self.estimator}"


class BanditResult(JobResult):
    kind: Literal["bandit"] = "bandit"
    spec: BanditSpec
    models: list[BanditModel]
    """Empty if the spec has `participants`."""
    participants: list[SimulatedParticipant] = []
    recovery: Recovery | None = None

    def rows(self) -> list[dict[str, Any]]:
        """The cell means, or the simulated trial table."""
        if self.participants:
            return [row for participant in self.participants for row in participant.list_trials()]
        return [
            {"solver": model.solver, "estimator": model.estimator}
            | cell.model_dump(exclude={"intervals"})
            | {
                f"{measure}_{bound}": value
                for measure, bounds in cell.intervals.items()
                for bound, value in zip(("low", "high"), bounds, strict=True)
            }
            for model in self.models
            for cell in model.cells
        ]

    def tables(self) -> list[Table]:
        if self.participants:
            return bandit_tables.format_simulation(self.participants, self.recovery)
        tables = []
        for solver in self.spec.solvers:
            models = [model for model in self.models if model.solver == solver]
            header = ["Block", "Teacher", "Game", *(model.estimator for model in models)]
            rows = [
                [cells[0].block, cells[0].teacher, cells[0].game]
                + [f"{c.reward:.2f} ± {c.intervals['reward'][1] - c.reward:.2f}" for c in cells]
                for cells in zip(*(model.cells for model in models), strict=True)
            ]
            tables.append(Table(f"Mean reward of {solver}, with 95% intervals", header, rows))
        rows = [
            [model.name, *(_format_agreement(model.humans[measure]) for measure in MEASURES)]
            for model in self.models
            if model.humans
        ]
        header = ["Model", "Reward", "Position variance", "Entropy"]
        title = "Against the means of the paper's participants: r (p), RMSE"
        return tables + [Table(title, header, rows)] * bool(rows)


def _format_agreement(agreement: Agreement) -> str:
    correlation = "-" if agreement.r is None else f"{agreement.r:.2f} ({agreement.p:.1g})"
    return f"{correlation}, {agreement.rmse:.2f}"


class BanditFitResult(JobResult):
    kind: Literal["bandit-fit"] = "bandit-fit"
    spec: BanditFitSpec
    """With `columns`, `codes` and `models` resolved."""
    participants: list[ParticipantFit]
    group: list[GroupFit]
    """The best model first, by summed BIC."""
    selection: list[ModelSelection] = []
    reading: TableReading | None = None
    trialwise: list[Trialwise] = []

    def rows(self) -> list[dict[str, Any]]:
        """A row for each participant and model."""
        return [
            {
                "participant": participant.participant,
                "model": name,
                "best": name == participant.best,
            }
            | fit.to_row()
            | {"missed": participant.missed}
            | {f"observed_{measure}": value for measure, value in participant.observed}
            | {f"simulated_{measure}": value for measure, value in fit.simulated}
            for participant in self.participants
            for name, fit in participant.models.items()
        ]

    def trial_rows(self) -> list[dict[str, Any]]:
        """A row for each of the participants' choices, under each model in `trialwise`."""
        arms = self.reading.arms if self.reading else []
        return [row for series in self.trialwise for row in series.to_rows(arms)]

    def tables(self) -> list[Table]:
        tables = [
            bandit_tables.format_reading(self.spec, self.reading),
            bandit_tables.format_participants(self.participants),
            *bandit_tables.format_group(self.group),
            *bandit_tables.format_conditions(self.group),
            *bandit_tables.format_selection(self.selection),
        ]
        return [table for table in tables if table.rows]
