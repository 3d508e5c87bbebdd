"""`watchlearn reproduce`: a paper's experiments as jobs, with a verdict on each claim."""

from collections.abc import Callable
from pathlib import Path

from watchlearn_server.reproductions import bandits, sldrl
from watchlearn_server.reproductions.verdicts import ReproductionResult, Runner

PAPERS: dict[str, Callable[[Runner, Path, bool], ReproductionResult | bandits.Reproduction]] = {
    "sldrl": sldrl.reproduce,
    "bandits": bandits.reproduce,
}
