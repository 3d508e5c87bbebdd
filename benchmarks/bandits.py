"""Thompson sampling on 24-pull games of the paper's 12 arms, on one core."""

import numpy as np

from timing import pin_to_one_core, run_peer, time_fastest_call
from watchlearn.models.bandits import Design
from watchlearn_server.bandits.simulation import draw_payoffs, simulate_teacher
from watchlearn_server.jit import Generator

RUN_COUNT, PULL_COUNT = 10_000, 24


def run_batched_numpy(payoffs):
    rng, runs = np.random.default_rng(0), np.arange(len(payoffs))
    alpha, beta = np.ones((2, *payoffs.shape))
    for _ in range(PULL_COUNT):
        arms = rng.beta(alpha, beta).argmax(axis=1)
        rewarded = rng.random(len(runs)) < payoffs[runs, arms]
        alpha[runs, arms] += rewarded
        beta[runs, arms] += ~rewarded


def run_compiled(payoffs):
    simulate_teacher(payoffs, 0, PULL_COUNT, Generator.from_labels(0))


def time_pull(run_games):
    """Microseconds for each pull."""
    payoffs = draw_payoffs(Design().arms, RUN_COUNT, np.random.default_rng(0))
    with pin_to_one_core():
        seconds = time_fastest_call(lambda: run_games(payoffs), 5)
    return seconds / (RUN_COUNT * PULL_COUNT) * 1e6


def benchmark_bandits(report):
    ours, numpy_time = time_pull(run_compiled), time_pull(run_batched_numpy)
    mabwiser_time = run_peer("time_mabwiser_pull", 12, PULL_COUNT)
    report.add_speedup("A Thompson pull, MABWiser online", ours, mabwiser_time, 500)
    report.add_speedup("A Thompson pull, NumPy batched over 10,000 runs", ours, numpy_time, 2)
