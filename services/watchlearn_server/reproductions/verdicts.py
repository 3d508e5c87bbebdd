"""A paper's claims: each is an effect measured per seed, and a decision rule on its interval."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from watchlearn.models.job_result import Table
from watchlearn.models.results import Result, TrainResult
from watchlearn.models.specs import Spec
from watchlearn.models.statistics import Estimate
from watchlearn_server.analysis.statistics import mean_estimate

type Runner = Callable[[Spec, Path, bool], Result]  # (spec, output_directory, write_report)
Verdict = Literal["holds", "not shown", "contradicted"]
type Results = Mapping[str, TrainResult]
type DecisionRule = Callable[[float, float], Verdict]


def judge_positive(low: float, high: float) -> Verdict:
    """For "A is better than B": the whole 95% interval must be above zero."""
    return "holds" if low > 0 else "contradicted" if high < 0 else "not shown"


def judge_no_difference(low: float, high: float) -> Verdict:
    """For "no significant difference", which holds if the 95% interval includes zero."""
    return "holds" if low <= 0 <= high else "contradicted"


def make_range_rule(minimum: float, maximum: float) -> DecisionRule:
    def rule(low: float, high: float) -> Verdict:
        if minimum <= low and high <= maximum:
            return "holds"
        return "contradicted" if high < minimum or low > maximum else "not shown"

    return rule


class Effect(NamedTuple):
    experiments: tuple[str, ...]
    unit: str
    per_seed: Callable[[Results], NDArray[np.float64]]


class ClaimOutcome(BaseModel):
    effect: Estimate
    verdict: Verdict


class Claim(NamedTuple):
    section: str
    text: str
    effect: Effect
    rule: DecisionRule = judge_positive

    def judge(self, results: Results) -> ClaimOutcome:
        effect = mean_estimate(self.effect.per_seed(results))
        assert effect.low is not None, "an interval needs at least two seeds"
        assert effect.high is not None
        return ClaimOutcome(effect=effect, verdict=self.rule(effect.low, effect.high))


class ClaimResult(ClaimOutcome):
    section: str
    claim: str
    unit: str
    exploratory: dict[str, ClaimOutcome] = {}
    """For a claim that does not hold: the outcome under each alternative interpretation."""


class ReproductionResult(BaseModel):
    paper: str
    format_version: int = 1
    quick: bool
    claims: list[ClaimResult]
    means: list[Table]

    def tables(self) -> list[Table]:
        holding_count = sum(claim.verdict == "holds" for claim in self.claims)
        title = f"{holding_count} of {len(self.claims)} claims hold"
        header = ["Section", "Claim", "Effect, with its 95% interval", "Verdict"]
        rows = [[c.section, c.claim, f"{c.effect} {c.unit}", c.verdict] for c in self.claims]
        tables = [Table(title + " (--quick: too few seeds to tell)" * self.quick, header, rows)]
        exploratory_rows = [
            [
                c.section * (i == 0),
                c.claim * (i == 0),
                interpretation,
                str(outcome.effect),
                outcome.verdict,
            ]
            for c in self.claims
            for i, (interpretation, outcome) in enumerate(c.exploratory.items())
        ]
        if exploratory_rows:
            title = "Exploratory: the claims that do not hold, under other readings of the paper"
            tables.append(
                Table(title, ["Section", "Claim", "Reading", "Effect", "Verdict"], exploratory_rows)
            )
        return [*tables, *self.means]
