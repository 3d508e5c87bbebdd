"""Real installs outside the checkout, with their dependencies resolved."""

import functools
import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import watchlearn
from helpers import ROOT, get_runs
from service_process import run_service
from watchlearn.models.results import RESULT
from watchlearn_server.serve.private_redis import find_server

UV = ROOT / ".tools" / "uv"
CLIENT = Path("clients", "python")
DEVELOPMENT_PYTHON = (ROOT / ".python-version").read_text().strip()
ISOLATED = {"PYTHONPATH": ""}  # An install must not import anything from the checkout.


def run_command(*command, cwd=None, environment=None):
    variables = {**os.environ, **(environment or {}), **ISOLATED}
    completed = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=variables)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


def create_venv(directory, version):
    command = [ROOT / "scripts" / "create_venv.sh", directory, version]
    completed = subprocess.run(command, capture_output=True, text=True)
    if completed.returncode:
        assert "could not be fetched" in completed.stderr, completed.stderr
        pytest.skip(f"Python {version} is not installed, and neither uv nor conda can fetch it")
    return directory


def install_packages(venv, *arguments):
    run_command(UV, "pip", "install", "--python", venv, *arguments)


def read_requirements(project_directory):
    project = tomllib.loads((project_directory / "pyproject.toml").read_text())["project"]
    return {
        canonicalize_name(requirement.name): requirement
        for requirement in map(Requirement, project["dependencies"])
    }


def get_lower_bound(requirement):
    (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
    return Version(bound)


@pytest.fixture
def example():
    """examples/foraging.yaml, with 2 seeds."""
    text = (ROOT / "examples" / "foraging.yaml").read_text()
    assert "seeds: 120" in text
    path = Path("foraging.yaml")
    path.write_text(text.replace("seeds: 120", "seeds: 2"))
    return path


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree, as a separate git repository."""
    directory = tmp_path_factory.mktemp("clone")
    for name in run_command("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]:
        run_command(*git, *command, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def sources(clone, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    run_command(
        UV, "build", "--out-dir", output_directory, clone
    )  # The sdist, and from it a wheel.
    (wheel,) = output_directory.glob("*.whl")
    return {"wheel": wheel, "git": f"git+file://{clone}"}


@pytest.fixture(scope="module")
def get_server_venv(tmp_path_factory):
    """One environment for each Python: the kernel cache is keyed by the install's path."""

    @functools.cache
    def get_venv(version):
        venv = create_venv(tmp_path_factory.mktemp("venv"), version)
        run_command(ROOT / "scripts" / "install_torch.sh", venv)  # From uv's cache, if it is there.
        (venv / "bin" / "redis-server").symlink_to(find_server())
        return venv

    return get_venv


@pytest.mark.timeout(900)  # The first install on another Python downloads torch.
@pytest.mark.parametrize(
    ("version", "source"),
    [
        (DEVELOPMENT_PYTHON, "wheel"),
        pytest.param(DEVELOPMENT_PYTHON, "git", marks=pytest.mark.long),
        pytest.param("3.15", "wheel", marks=pytest.mark.long),
        pytest.param("3.15", "git", marks=pytest.mark.long),
    ],
)
def test_the_full_install_runs_and_serves(version, source, get_server_venv, sources, example):
    venv = get_server_venv(version)
    python = venv / "bin" / "python"
    # The pinned versions are already in uv's cache. Another Python resolves as a user's would.
    pins = ["--constraint", ROOT / "constraints.txt"] if version == DEVELOPMENT_PYTHON else []
    install_packages(venv, "--reinstall-package=watchlearn", *pins, sources[source])
    location = run_command(python, "-c", "import watchlearn_server as s; print(s.__file__)")
    assert Path(location).is_relative_to(venv / "lib" / f"python{version}")
    assert not list(venv.glob("lib/*/site-packages/h5py"))

    cache = {"WATCHLEARN_CACHE_DIR": str(venv / "cache")}
    command = venv / "bin" / "watchlearn", "run", example, "--json", "--out=out"
    local = RESULT.validate_json(run_command(*command, environment=cache))
    with run_service(
        Path("data").absolute(), "--workers=1", environment=cache | ISOLATED, python=python
    ) as service:
        served = RESULT.validate_json(run_command(*command, environment=service.environment))
        assert [job.id for job in service.client().jobs.list()] == [served.job]
    assert get_runs(local) == get_runs(served) == get_runs(watchlearn.run(example))


@pytest.fixture(scope="module")
def client_venv(clone, tmp_path_factory):
    """The client alone, on its oldest Python and with its lowest allowed dependencies."""
    venv = create_venv(tmp_path_factory.mktemp("client"), "3.10")
    requirements = "--requirements", clone / CLIENT / "pyproject.toml"
    install_packages(venv, "--resolution=lowest-direct", *requirements, clone / CLIENT)
    return venv


def test_the_client_installs_with_its_lower_bounds_and_no_engine(client_venv):
    listing = json.loads(run_command(UV, "pip", "list", "--python", client_venv, "--format=json"))
    installed = {canonicalize_name(each["name"]): Version(each["version"]) for each in listing}
    assert not installed.keys() & {"torch", "numba", "celery"}
    expected = {
        name: get_lower_bound(requirement)
        for name, requirement in read_requirements(ROOT / CLIENT).items()
    }
    assert {name: installed[name] for name in expected} == expected


def test_the_client_alone_submits_a_job(client_venv, service, example):
    command = [client_venv / "bin" / "watchlearn", "run", example]
    table = run_command(*command, "--out=out", environment=service.environment)
    assert "sldrl - dqn" in table
    assert Path("out/curves.png").exists()
    no_service = subprocess.run(command, capture_output=True, text=True, env=os.environ | ISOLATED)
    assert "pass --url" in no_service.stderr


def test_the_client_alone_trains_cartpole_over_grpc(client_venv, service):
    install_packages(client_venv, "--resolution=lowest-direct", "gymnasium>=1.1")
    script = ROOT / "examples" / "control_cartpole.py"
    output = run_command(client_venv / "bin" / "python", script, environment=service.environment)
    assert float(output.split()[-1]) >= 475


def test_the_full_distribution_has_all_the_clients_dependencies():
    server, client = read_requirements(ROOT), read_requirements(ROOT / CLIENT)
    assert client.keys() < server.keys()
    for name, requirement in client.items():
        assert get_lower_bound(server[name]) >= get_lower_bound(requirement)
