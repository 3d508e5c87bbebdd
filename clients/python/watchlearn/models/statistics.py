"""The statistics in a result. The sample is always the seeds. Undefined values are None."""

from pydantic import BaseModel


class Estimate(BaseModel):
    """A value with its 95% interval."""

    value: float | None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.low is None and self.high is None:
            return format_number(self.value)
        return (
            f"{format_number(self.value)} [{format_number(self.low)}, {format_number(self.high)}]"
        )


class Band(BaseModel):
    """An estimate at every checkpoint."""

    value: list[float]
    low: list[float] | None = None
    high: list[float] | None = None


class TargetSummary(BaseModel):
    reached: int
    never: int
    median_steps: Estimate
    """Runs that never reached the target rank last. None means beyond the budget."""


class Summary(BaseModel):
    mean: Band
    iqm: Band
    """The interquartile mean."""
    overall: Estimate
    """The mean, over seeds, of each run's mean over all checkpoints."""
    final: Estimate
    target: TargetSummary | None = None
    diverged: int = 0
    stopped: int = 0


class Window(BaseModel):
    """Consecutive checkpoints at which one agent is significantly better."""

    first: int
    last: int
    better: str


class PointwiseTests(BaseModel):
    p_adjusted: list[float]
    """After Benjamini-Hochberg correction over the checkpoints."""
    windows: list[Window]


class Comparison(BaseModel):
    """Agent `a` against agent `b`, paired by seed."""

    a: str
    b: str
    difference: Estimate
    """a - b, in the mean over the whole curve."""
    p: float | None = None
    """The paired t-test of that difference."""
    p_adjusted: float | None = None
    """After Benjamini-Hochberg correction over the job's comparisons."""
    effect_size: float | None = None
    """Cohen's d for pairs: the mean difference over its standard deviation."""
    better: str | None = None
    """The better agent, if `p_adjusted` is under 0.05."""
    statement: str = ""
    t_test: PointwiseTests | None = None
    wilcoxon: PointwiseTests | None = None


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
