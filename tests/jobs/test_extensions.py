"""An agent that holds no `Dqn` works wherever a built-in one does."""

import importlib
import os
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from resumption import assert_resumption_changes_nothing

import watchlearn
from custom_envs import Match
from helpers import ROOT
from service_process import run_service
from watchlearn_server.jit import Generator
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.checkpoints import capture_state, restore_state
from watchlearn_server.serialization.onnx_export import export_onnx

pytestmark = pytest.mark.system

EXAMPLES = ROOT / "examples" / "extending"
SETTINGS = {"algorithm": "lab/reinforce", "learning_rate": 0.01, "batch_size": 16}
SPEC = {"env": "Match-v0", "steps": 600, "eval": {"every": 300}, "agents": {"a": SETTINGS}}


@pytest.fixture(autouse=True)
def register_agent(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    importlib.import_module("reinforce_agent")


@pytest.fixture
def extended_client(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES), prepend=os.pathsep)
    options = "--workers=1", "--env-module=custom_envs", "--env-module=reinforce_agent"
    with run_service(tmp_path / "service", *options) as service, service.client() as client:
        yield client


def test_extension_trains_and_its_saved_file_is_evaluated_and_trained_further():
    result = watchlearn.run(SPEC, workers=1)
    assert result.agents["a"].runs[0].scores[-1] == 1
    file = result.saved("a", 0)
    assert watchlearn.run({"kind": "evaluate", "agent": file}, workers=1).score.value == 1
    continued = watchlearn.run(
        SPEC | {"steps": 1, "agents": {"a": {"start_from": file}}}, workers=1
    )
    assert continued.agents["a"].runs[0].scores == [1]


def test_custom_policy_is_not_exported_as_an_argmax():
    file = Path(watchlearn.run(SPEC | {"steps": 300}, workers=1).saved("a", 0))
    with pytest.raises(watchlearn.InvalidInput, match="MostProbablePolicy cannot be exported"):
        export_onnx(SavedAgent.parse(file.read_bytes()))


def test_extension_resumes_from_checkpoints_bit_for_bit():
    assert_resumption_changes_nothing(SPEC | {"env": "cartpole", "steps": 1000, "keep": "full"})


def test_extension_is_driven_over_grpc_saved_and_evaluated(extended_client):
    env = Match()
    agent = extended_client.agents.create("a", env.observation_space, env.action_space, **SETTINGS)
    envs = gymnasium.vector.SyncVectorEnv([Match] * 4, autoreset_mode="SameStep")
    assert np.mean(agent.drive(envs, 200, seed=0)[-100:]) > 0.9
    assert agent.history()[-1].steps == 800
    with agent.connect(learn=False) as control:
        assert [control.reset([observation]) for observation in (-1.0, 1.0)] == [-1, 0]
    spec = {"kind": "evaluate", "agent": agent.id, "env": "Match-v0"}
    assert extended_client.submit(spec).wait().score.value == 1


def test_struct_without_get_state_saves_every_field():
    class Struct(NamedTuple):
        log: np.ndarray
        rng: Generator

    source = Struct(np.arange(3), Generator.from_labels("source"))
    restored = Struct(np.zeros(3, np.int64), Generator.from_labels("restored"))
    restore_state(restored, capture_state(source).get_arrays())
    assert restored.log.tolist() == [0, 1, 2]
    assert restored.rng.state == source.rng.state
