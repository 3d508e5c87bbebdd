"""The hierarchical fit against NumPyro's NUTS on the same model and data, each on one core.

NUMPYRO_PYTHON is the interpreter of an environment with requirements-numpyro.txt. Both sides run
two chains. NumPyro warms up for 500 draws and keeps 500, and its time includes compilation. Its
diagnostics give the effective sample sizes of both.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import recovery
from timing import pin_to_one_core
from watchlearn_server.bandits.models import parse_model

PARTICIPANT_COUNT = 24  # Each makes 120 choices.


def fit_with_watchlearn(trials):
    """Return the CPU seconds, [participant, parameter, (low, median, high)], and the draws."""
    start = time.process_time()
    hierarchy = recovery.sample_hierarchy(trials)
    fit = hierarchy.summarise()
    quantiles = [[(e.low, e.value, e.high) for e in each.values()] for each in fit.participants]
    return time.process_time() - start, np.array(quantiles), hierarchy.get_draws()


def fit_with_numpyro(trials, our_draws):
    columns = {
        "arms": trials.arms,
        "rewards": np.nan_to_num(2 * trials.rewards - 1),
        "is_own": trials.is_own,
        "is_first": np.diff(trials.bandits, prepend=-1) != 0,
    }
    request = {
        "trials": {k: v.reshape(PARTICIPANT_COUNT, -1).T.tolist() for k, v in columns.items()},
        "draws": our_draws.tolist(),
    }
    command = [
        os.environ.get("NUMPYRO_PYTHON", sys.executable),
        Path(__file__).with_name("hierarchical_peer.py"),
    ]
    reply = json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))
    return {name: np.array(value) for name, value in reply.items()}


def main():
    trials, _ = recovery.simulate_population(PARTICIPANT_COUNT, seed=0, repeats=3)
    with pin_to_one_core():
        fit_with_watchlearn(trials)  # Loads or compiles the kernel.
        our_seconds, ours, draws = fit_with_watchlearn(trials)
        reply = fit_with_numpyro(trials, draws)
    peer_seconds, theirs = reply["seconds"], reply["quantiles"]
    ratio = peer_seconds / our_seconds
    print(f"CPU seconds: {our_seconds:.1f}, against NumPyro's {peer_seconds:.1f} ({ratio:.0f}x)")
    for i, name in enumerate(parse_model(recovery.POPULATION_MODEL).parameters):
        r = np.corrcoef(ours[:, i, 1], theirs[:, i, 1])[0, 1]
        widths = np.ptp(ours[:, i], axis=1) / np.ptp(theirs[:, i], axis=1)
        print(f"{name}: r of medians {r:.3f}; ratio of interval widths {np.median(widths):.2f}")
    for level, rows in ("participants", slice(-2)), ("population", slice(-2, None)):
        sizes = reply["our_sample_sizes"][rows], reply["peer_sample_sizes"][rows]
        ours, theirs = (f"minimum {s.min():.0f}, median {np.median(s):.0f}" for s in sizes)
        print(f"Effective sample sizes, {level}: {ours}, against NumPyro's {theirs}")


if __name__ == "__main__":
    main()
