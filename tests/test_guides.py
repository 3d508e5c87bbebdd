"""Every command and code sample of the README and the guides, run in order as a reader would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from helpers import ROOT

PAGES = [
    "README.md",
    "docs/extending.md",
    *(f"docs/guides/{p.name}" for p in sorted((ROOT / "docs/guides").iterdir())),
]
# The `service` fixture replaces `watchlearn serve`. `make` does a dry run, because `make test`
# would recurse; the demo's script is tested below with a smaller spec.
SHELL_PREAMBLE = """set -e
make() { command make --dry-run --directory "$ROOT" "$@"; }
watchlearn() { [ "$1" = serve ] && set -- status; command watchlearn "$@"; }
"""


def play_study(link):
    url, token = link.split("/play#")
    with httpx.Client(
        base_url=f"{url}/v1/play/players", headers={"Authorization": f"Bearer {token}"}
    ) as http:
        view = http.post(f"{url}/v1/play/players", timeout=60).json()
        for step in range(24):
            http.post(
                f"/{view['player']}/moves", json={"step": step, "arm": step % 4}
            ).raise_for_status()


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.long
def test_every_code_block_of_a_page_runs(page, service, service_home):
    shutil.copytree(ROOT / "examples", "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "ROOT": str(ROOT), "WATCHLEARN_HOME": str(service_home)}
    blocks = re.findall(r"```(sh|python|yaml)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for language, text in blocks:
        if language == "yaml":
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
            continue
        command = (
            ["bash", "-c", SHELL_PREAMBLE + text] if language == "sh" else ["python", "-uc", text]
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=variables, **pipes) as process:
            if "input(" in text:
                play_study(process.stdout.readline().split()[-1])
            process.communicate("\n")
        assert process.returncode == 0, text


def run_demo(directory, **variables):
    """scripts/demo.py, with 2 seeds."""
    shutil.copytree(ROOT / "scripts", directory / "scripts")
    (directory / "examples").mkdir()
    spec = (ROOT / "examples/foraging.yaml").read_text()
    (directory / "examples/foraging.yaml").write_text(spec.replace("seeds: 120", "seeds: 2"))
    command = [sys.executable, directory / "scripts/demo.py", "--out=out"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.long
def test_the_demos_first_run_prints_its_table_and_no_json(tmp_path):
    demo = run_demo(tmp_path, WATCHLEARN_CACHE_DIR=str(tmp_path / "cache"))
    assert demo.returncode == 0, demo.stderr
    assert "compiles" in demo.stdout
    assert "sldrl - dqn" in demo.stdout
    assert "{" not in demo.stdout + demo.stderr
    assert (tmp_path / "out/curves.png").exists()


def test_the_demo_shows_why_its_service_did_not_start(tmp_path):
    demo = run_demo(tmp_path, WATCHLEARN_LOG_LEVEL="loud")
    assert demo.returncode == 1
    assert "WATCHLEARN_LOG_LEVEL" in demo.stderr
    assert "Traceback" not in demo.stderr
