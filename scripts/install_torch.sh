#!/usr/bin/env bash
# Installs the pinned torch in the virtual environment $1: a CPU build where one is reachable, and
# otherwise the default build, which on Linux includes several gigabytes of CUDA libraries.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
install=("$root/.tools/uv" pip install --quiet --python "$1" --constraint "$root/constraints.txt" torch)

if [ "$(uname)" = Linux ]; then
  UV_HTTP_RETRIES=0 "${install[@]}" --torch-backend cpu 2>/dev/null && exit
  echo "No CPU build of torch is reachable. Installing the default build, which is larger."
fi
"${install[@]}"
