import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ENDLESS, SMALL, run_cli
from watchlearn.jobs import parse_event_data


@pytest.fixture
def spec():
    Path("spec.json").write_text(json.dumps(SMALL | {"name": "[red]mine"}))
    return "spec.json"


def test_run_prints_a_table_and_saves_a_plot_and_the_agents(spec):
    process = run_cli("run", spec)
    assert "3 seeds, with 95% intervals" in process.stdout
    assert "sldrl - dqn" in process.stdout
    assert "[red]mine: 100%" in process.stderr
    (directory,) = Path("watchlearn-runs").iterdir()
    assert (directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(directory.glob("agents/*/*.safetensors"))) == 9


def test_the_service_gives_the_same_and_the_resolved_spec_runs_again(spec, service):
    served = json.loads(run_cli("run", spec, "--json", "--out=out", env=service.environment).stdout)
    again = json.loads(run_cli("run", "out/spec.yaml", "--json").stdout)
    assert (served["agents"], served["spec"]) == (again["agents"], again["spec"])


def test_job_and_agent_commands(spec, service):
    def run_command(*arguments, code=0):
        return run_cli(*arguments, env=service.environment, code=code).stdout

    job = run_command("jobs", "submit", spec).strip()
    assert "Mean over the curve" in run_command("jobs", "result", job)
    assert "[red]mine" in run_command("jobs", "list", "--limit=1")
    assert len(json.loads(run_command("agents", "list", "--job", job, "--json"))) == 9
    assert json.loads(run_command("agents", "show", f"{job}/bc/0"))["steps"] == 1500
    run_command("agents", "export", f"{job}/bc/0", "policy.onnx")
    assert Path("policy.onnx").stat().st_size > 3000
    run_command("jobs", "delete", job)
    run_command("jobs", "show", job, code=1)


def test_ctrl_c_cancels_the_job_on_the_service(service, client):
    Path("endless.json").write_text(json.dumps(ENDLESS))
    command = [sys.executable, "-m", "watchlearn", "run", "endless.json"]
    with subprocess.Popen(
        command, env=service.environment, stderr=subprocess.PIPE, text=True
    ) as run:
        job = client.jobs.get(run.stderr.readline().split()[1])
        next(info for info in job.events() if info.state == "running")
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert job.refresh().state == "cancelled"


def test_a_service_download_never_overwrites_a_file(spec, service):
    for name in "spec.yaml", "scores.csv":
        Path(name).write_text("mine")
    run_cli("run", spec, "--out=.", env=service.environment)
    assert [Path(name).read_text() for name in ("spec.yaml", "scores.csv")] == ["mine", "mine"]
    (result_path,) = Path().glob("*/result.json")
    assert result_path.with_name("scores.csv").read_text().startswith("agent,seed")


def test_a_job_name_may_contain_unicode_line_separators(client):
    name = "a\u2028b\u2029c"
    job = client.submit(SMALL | {"name": name, "seeds": 1, "agents": ["dqn"]})
    assert job.wait().spec.name == job.info.name == name


@given(st.lists(st.text()), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 20))
def test_event_parsing_is_independent_of_chunking(values, newline, chunk_size):
    events = [
        f": ping{newline}data: {json.dumps(v, ensure_ascii=False)}{newline * 2}" for v in values
    ]
    stream = "".join([*events, 'data: "trunc']).encode()
    chunks = map(bytes, itertools.batched(stream, chunk_size, strict=False))
    assert [json.loads(data) for data in parse_event_data(chunks)] == values


def test_help_imports_no_slow_library():
    process = run_cli("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in modules
    assert modules.isdisjoint({"httpx", "numpy", "pydantic", "rich", "watchlearn_server"})


def test_errors_are_one_plain_message():
    Path("bad.yaml").write_text("env: foraging\nsteps: 100\nagents: [bc]")
    assert run_cli("run", "bad.yaml", code=2).stderr.startswith(
        "error: agents.bc.teachers: bc needs"
    )
    assert run_cli("run", "absent.yaml", code=2).stderr.startswith("error: cannot read the spec")


def test_an_env_module_reaches_every_process():
    Path("spec.yaml").write_text("env: Match-v0\nsteps: 1500\nseeds: 2")
    result = json.loads(
        run_cli("run", "spec.yaml", "--json", "--env-module=custom_envs", "--workers=2").stdout
    )
    assert result["agents"]["trust"]["summary"]["final"]["value"] == 1
