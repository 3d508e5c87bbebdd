import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import watchlearn_server

ENTROPY_SCRIPT = """
import numpy
from watchlearn_server.jit import bind
from watchlearn_server.agents.sldrl import equations
print(round(bind(equations.compute_entropy)(numpy.zeros(2, numpy.float32)), 3))
"""
WEIGHTS_SCRIPT = """
import hashlib, watchlearn
agents = {"dqn": {"hidden": [24, 70, 8], "batch_size": 13}}
result = watchlearn.run({"env": "cartpole", "steps": 2000, "agents": agents})
print(hashlib.sha256(open(result.saved("dqn", 0), "rb").read()).hexdigest())
"""


def run_python(code, **variables):
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip(), "Compiling" in process.stderr


def test_an_edit_in_a_callees_file_is_never_hidden(tmp_path):
    package = tmp_path / "source" / "watchlearn_server"
    shutil.copytree(Path(watchlearn_server.__file__).parent, package)
    variables = {"PYTHONPATH": str(package.parent), "WATCHLEARN_CACHE_DIR": str(tmp_path / "cache")}
    assert run_python(ENTROPY_SCRIPT, **variables) == ("0.693", True)
    assert run_python(ENTROPY_SCRIPT, **variables) == ("0.693", False)
    callee = package / "networks" / "normalization.py"
    callee.write_text(callee.read_text().replace("EPSILON = 1e-8", "EPSILON = 0.5"))
    assert run_python(ENTROPY_SCRIPT, **variables) == ("0.0", True)


@pytest.mark.long
def test_the_vector_width_never_changes_a_result(tmp_path):
    from numba.core.codegen import get_host_cpu_features

    narrow_features = get_host_cpu_features().replace("+avx512", "-avx512")
    narrow_digest, _ = run_python(
        WEIGHTS_SCRIPT, NUMBA_CPU_FEATURES=narrow_features, WATCHLEARN_CACHE_DIR=str(tmp_path)
    )
    assert run_python(WEIGHTS_SCRIPT)[0] == narrow_digest


def test_a_new_network_size_compiles_nothing():
    run_python(WEIGHTS_SCRIPT)
    assert not run_python(WEIGHTS_SCRIPT.replace("[24, 70, 8]", "[]").replace("13", "1"))[1]
