"""Simulation of a design with one estimator. All models share the same bandits and teachers."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from watchlearn.models.bandits import BanditSpec, Game
from watchlearn_server.bandits.estimators import Estimator
from watchlearn_server.bandits.simulation import (
    compute_measures,
    draw_payoffs,
    simulate_game,
    simulate_teacher,
)
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.jit import Generator, derive_seed

RUNS_PER_CHUNK = 2000
type CellKey = tuple[str, str, str, str]  # Solver, block, teacher and game.


def load_means(path: Path) -> Any:
    return np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")


def load_human_means() -> dict[tuple[str, str, str], Any]:
    """Return the means of the paper's participants, keyed by block, teacher and game."""
    rows = load_means(Path(__file__).parent / "reference" / "bandit_human_means.csv")
    return {(row["block"], row["teacher"], row["game"]): row for row in rows}


class Experiment:
    def __init__(self, spec: BanditSpec, estimator: Estimator) -> None:
        self._spec, self._estimator = spec, estimator
        self.measurements: dict[CellKey, list[dict[str, Float64Array]]] = defaultdict(list)

    def run(self) -> Iterator[float]:
        """Simulate every condition, yielding the progress from 0 to 1."""
        spec = self._spec
        for first_run in range(0, spec.runs, RUNS_PER_CHUNK):
            for block, teacher in spec.design.list_conditions():
                self._simulate_block(
                    block, teacher, first_run, min(RUNS_PER_CHUNK, spec.runs - first_run)
                )
                yield first_run / spec.runs

    def _simulate_block(
        self, block: list[Game], teacher: str, first_run: int, run_count: int
    ) -> None:
        design, block_name = self._spec.design, "-".join(block)
        seed = derive_seed(self._spec.seed, block_name, teacher, first_run)
        payoffs = draw_payoffs(design.arms, run_count, np.random.default_rng(seed))
        social_counts = np.zeros((run_count, design.arm_count, 2))
        own_counts = {solver: social_counts.copy() for solver in self._spec.solvers}
        play_game_count = 0
        for game_index, game in enumerate(block):
            rng = Generator.from_labels(seed, game_index)
            if game == "watch":
                demonstration, true_counts = simulate_teacher(
                    payoffs, design.teachers[teacher], design.pulls, rng
                )
                if not design.rewards_seen:
                    demonstration = demonstration.without_rewards()
                uses_true_counts = self._estimator.name == "true-counts"
                social_counts += (
                    true_counts if uses_true_counts else self._estimator.estimate(demonstration)
                )
                continue
            play_game_count += 1
            if play_game_count > 2 and design.is_paper_design:  # The paper analyses two per block.
                return
            for solver, counts in own_counts.items():
                history = simulate_game(
                    solver,
                    payoffs,
                    counts,
                    social_counts,
                    design.pulls,
                    Generator.from_labels(seed, game_index),
                )
                self.measurements[solver, block_name, teacher, f"play{play_game_count}"].append(
                    compute_measures(history, design.arm_count)
                )
