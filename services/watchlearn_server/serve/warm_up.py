"""Compile the usual kernels ahead of their first use: `watchlearn warm-up`."""

import tempfile
from pathlib import Path

from watchlearn.spec_files import load_spec
from watchlearn_server.jobs import local

_DISCRETE = {"agents": ["dqn", "ppo", "bc", "sldrl", "trust"], "teachers": ["expert", "random"]}
_CONTINUOUS = {"agents": ["sac", "ppo", "bc"], "teachers": ["random"]}
_FIELDS_BY_ENV = {
    "foraging": _DISCRETE,
    "cartpole": _DISCRETE,
    "CartPole-v1": _DISCRETE,
    "Pendulum-v1": _CONTINUOUS,
}


def warm_up() -> None:
    """Run each algorithm in a short job. Step control still compiles on its first stream."""
    for env, fields in _FIELDS_BY_ENV.items():
        spec = load_spec({"env": env, "steps": 100, "eval": {"every": 100}, **fields})
        with tempfile.TemporaryDirectory() as output_directory:
            local.run_job(spec, Path(output_directory), local.RunOptions(max_workers=1))
