#!/usr/bin/env bash
# Creates the virtual environment $1 with Python $2 (default: .python-version), whatever `python3`
# is. It finds or installs uv as .tools/uv, then finds or fetches the interpreter. It needs no root.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tools=$root/.tools
version=${2:-$(cat "$root/.python-version")}
mkdir -p "$tools"

conda_create() {
  for tool in micromamba mamba conda; do
    command -v "$tool" >/dev/null || continue
    rm -rf "$1"
    "$tool" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "$2" >&2 &&
      return
  done
  return 1
}

# Runs outside the checkout, where pyenv would refuse .python-version if it lacks that version.
install_uv() {
  cd /
  command -v uv && return
  local prefix=$tools/uv-prefix
  python3 -m pip --disable-pip-version-check --quiet install --upgrade --target "$prefix" uv 2>/dev/null ||
    { python3 -m venv --clear "$prefix" && "$prefix/bin/pip" --quiet install uv; } >&2 ||
    conda_create "$prefix" uv || return 1
  echo "$prefix/bin/uv"
}

find_python() {
  local prefix=$tools/python-$version
  "$tools/uv" python find --no-project --system "$version" 2>/dev/null && return
  # pyenv's shims hide the versions that are not selected.
  PYENV_VERSION=$version "python$version" -c 'import sys; print(sys.executable)' 2>/dev/null && return
  if [ -x "$prefix/bin/python" ]; then
    echo "$prefix/bin/python"
  elif "$tools/uv" python install --quiet --no-bin "$version" 2>/dev/null; then
    "$tools/uv" python find --no-project --system "$version"
  else
    conda_create "$prefix" "python=$version" && echo "$prefix/bin/python"
  fi
}

if [ ! -x "$tools/uv" ]; then
  uv=$(install_uv) || {
    echo "uv could not be installed with pip or conda. Install uv, then run make again." >&2
    exit 1
  }
  ln -sf "$uv" "$tools/uv"
fi
python=$(find_python) || {
  echo "Python $version could not be fetched with uv or conda. Install it, then run make again." >&2
  exit 1
}
# --seed adds pip. Without it, `pip` in the activated environment would install into another Python.
"$tools/uv" venv --quiet --no-project --clear --seed --python "$python" "$1"
