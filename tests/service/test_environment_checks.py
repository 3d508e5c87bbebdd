"""A request's environment is built outside the gateway, within limits, and opens no path."""

import os
from pathlib import Path

import psutil
import pytest

import watchlearn
from helpers import find_service_processes
from service_process import run_service
from watchlearn_server.environments.path_options import check_path_options


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"xml_file": "/data/secret"}, "xml_file"),
        ({"xml_file": "secret"}, "xml_file"),
        ({"modelPath": "secret"}, "modelPath"),
        ({"level": "../secret"}, "level"),
        ({"level": "a\\b"}, "level"),
        ({"level": "~"}, "level"),
        ({"level": "out.csv"}, "level"),
        ({"level": "present"}, "level"),
        ({"config": {"maps": ["a", "/data/secret"]}}, "config.maps.1"),
        ({"weights": {"/data/secret": 1}}, "weights"),
        ({"level": "/allowed/../data/secret"}, "level"),
        ({"level": "/allowed-not/secret"}, "level"),
    ],
)
def test_an_option_that_could_be_a_path_is_refused(options, field):
    Path("present").touch()
    with pytest.raises(watchlearn.InvalidInput, match="WATCHLEARN_ENV_PATHS") as raised:
        check_path_options(options, [Path("/allowed")])
    assert raised.value.problems[0]["field"] == f"env.options.{field}"
    check_path_options(options, [Path("/")])


def test_ordinary_options_are_accepted():
    options = {
        "map_name": "8x8",
        "render_mode": "rgb_array",
        "desc": ["SFFF", "..#.", "S..G", "F" * 700],
        "agent_start_dir": 2,
        "shortest_path": True,
        "profile": "v1.2",
        "mission": "Go to the door. Open it.",
        "xml_file": None,
        "reward_weights": {"distance": 0.5},
    }
    check_path_options(options, [])


@pytest.fixture(scope="module")
def allowed_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def limited_service(isolated, tmp_path_factory, allowed_directory):
    environment = {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]]),
        "WATCHLEARN_ENV_PATHS": str(allowed_directory),
        "WATCHLEARN_ENV_TIMEOUT": "3",
        "WATCHLEARN_ENV_MEMORY_MIB": "50",
    }
    options = "--workers=0", "--env-module=misbehaving_envs"
    with run_service(tmp_path_factory.mktemp("data"), *options, environment=environment) as service:
        yield service


def submit_job(service, env="Misbehaving-v0", **options):
    spec = {"env": {"id": env, "options": options}, "steps": 100, "agents": ["dqn"]}
    return service.client().submit(spec)


def test_only_a_file_in_an_allowed_directory_is_read(limited_service, allowed_directory, tmp_path):
    (tmp_path / "secret").write_text("password")
    (allowed_directory / "link").symlink_to(tmp_path / "secret")
    (allowed_directory / "size").write_text("3")
    assert (
        submit_job(limited_service, source=str(allowed_directory / "size")).info.state == "queued"
    )
    for env, option in ("Misbehaving-v0", "source"), ("Hopper-v5", "xml_file"):
        for path in tmp_path / "secret", allowed_directory / "link":
            with pytest.raises(watchlearn.InvalidInput, match="could be a path") as raised:
                submit_job(limited_service, env, **{option: str(path)})
            assert "password" not in str(raised.value)


def test_a_constructor_that_hangs_grows_or_exits_does_not_affect_the_gateway(
    limited_service, allowed_directory
):
    os.mkfifo(allowed_directory / "fifo")
    (gateway,) = find_service_processes(limited_service, "gateway")
    for options, message in [
        ({"source": str(allowed_directory / "fifo")}, "takes over 3 s"),
        ({"mebibytes": 500, "seconds": 0}, "needs over 50 MiB"),
        ({"exit_code": 7}, "ends its process, with status 7"),
    ]:
        with pytest.raises(watchlearn.InvalidInput, match=f"Misbehaving-v0 {message}"):
            submit_job(limited_service, **options)
    assert submit_job(limited_service, "FrozenLake-v1", map_name="8x8").info.state == "queued"
    assert gateway.status() != psutil.STATUS_ZOMBIE
    assert len(gateway.children()) == 1
    assert not any("mujoco" in mapping.path for mapping in gateway.memory_maps())
