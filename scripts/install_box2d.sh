#!/usr/bin/env bash
# Builds Box2D, which has no wheel for Python 3.14, in the virtual environment $1. Its setup.py needs
# swig on PATH and no build isolation. Without a C++ compiler, the tests that need it are skipped.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$(cd "$1" && pwd)

PATH=$venv/bin:$PATH "$root/.tools/uv" pip install --quiet --python "$venv" --no-build-isolation \
  --constraint "$root/constraints.txt" box2d-py ||
  echo "Box2D could not be built, which needs a C++ compiler. The tests that use it will be skipped."
