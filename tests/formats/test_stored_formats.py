"""Agent files and results of release 0.1.0, and the strictness of the loader."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import scenarios
from release import DIRECTORY, EXPECTED, get_agent_path

import watchlearn
from watchlearn.models.results import RESULT
from watchlearn_server.serialization.agent_files import SavedAgent, encode_agent_file, save_agent
from watchlearn_server.serialization.arrays import FORMAT_VERSION
from watchlearn_server.serialization.checkpoints import Checkpoint, capture_state, restore_state
from watchlearn_server.serialization.onnx_export import export_onnx

UNNORMALIZED_AGENTS = [*scenarios.ALGORITHMS, "image", "dict"]


def parse_agent(name):
    return SavedAgent.parse(get_agent_path(name).read_bytes())


def compute_onnx_values(saved, observation):
    session = onnxruntime.InferenceSession(export_onnx(saved))
    return session.run(["values"], {"observation": np.float32([observation])})[0][0].tolist()


def evaluate_agent(path, **spec):
    result = watchlearn.run(
        {"kind": "evaluate", "agent": str(path), "episodes": 5} | spec, workers=1
    )
    return [episode.score for episode in result.episodes], result.copying


@pytest.mark.parametrize("name", UNNORMALIZED_AGENTS)
def test_an_agent_file_exports_the_recorded_values(name):
    saved = parse_agent(name)
    values = compute_onnx_values(saved, np.ones(saved.description.spaces.observation.size))
    assert values == pytest.approx(EXPECTED["agents"][name]["values"], rel=1e-6)


@pytest.mark.parametrize("name", EXPECTED["agents"])
def test_an_agent_file_gives_the_recorded_scores(name):
    expected = EXPECTED["agents"][name]
    assert evaluate_agent(get_agent_path(name)) == (expected["scores"], expected["copying"])


@pytest.mark.parametrize("name", scenarios.REPEATABLE)
def test_an_agent_file_continues_training_to_the_recorded_runs(name):
    spec = {
        "env": "cartpole",
        "steps": 600,
        "eval": {"every": 200, "episodes": 3},
        "teachers": ["expert"],
        "agents": {"a": {"start_from": str(get_agent_path(name))}},
    }
    runs = scenarios.get_runs(watchlearn.run(spec, workers=1))
    assert runs == EXPECTED["agents"][name]["continued"]


def test_a_trust_agent_continues_training_from_its_policy():
    path, expected = get_agent_path("trust"), EXPECTED["agents"]["trust"]
    spec = {"env": "cartpole", "steps": 20, "agents": {"a": {"start_from": str(path)}}}
    result = watchlearn.run(spec | {"teachers": ["random"]}, workers=1)
    assert evaluate_agent(result.saved("a", 0)) == (expected["scores"], expected["copying"])


@pytest.mark.parametrize("name", EXPECTED["agents"])
def test_an_agent_that_is_saved_again_gives_the_recorded_scores(name):
    saved, expected = parse_agent(name), EXPECTED["agents"][name]
    path = Path("upgraded.safetensors")
    path.write_bytes(save_agent(saved.load_for_inference(), saved.description, with_replay=False))
    assert evaluate_agent(path) == (expected["scores"], expected["copying"])


def test_a_normalized_agent_scores_the_same_without_its_wrapper():
    env = {"id": "CartPole-v1", "options": {"max_episode_steps": 200}}
    scores, _ = evaluate_agent(get_agent_path("normalized"), env=env)
    assert scores == EXPECTED["agents"]["normalized"]["scores"]


def test_a_normalized_agent_exports_its_statistics():
    """The recorded values are for a normalized input of ones: one deviation above the mean."""
    arrays = safetensors.numpy.load_file(get_agent_path("normalized"))
    (mean,), (variance,) = (
        [array for name, array in arrays.items() if f".obs_rms.{field}." in name]
        for field in ("mean", "var")
    )
    values = compute_onnx_values(parse_agent("normalized"), mean + np.sqrt(variance + 1e-8))
    assert values == pytest.approx(EXPECTED["agents"]["normalized"]["values"], rel=1e-5)


def test_a_result_opens_whole():
    content = (DIRECTORY / "result.json").read_text()
    result = RESULT.validate_json(content)
    expected = json.loads(content)
    for setting in "audition", "appetite", "clone_pace", "clone_decay", "clone_doubt":
        del expected["spec"]["agents"]["trust"][setting]
    assert_contains(result.model_dump(mode="json"), expected)


def assert_contains(actual, expected, path="result"):
    """`actual` may have fields that were added later."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, path
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == expected, path


def test_a_newer_result_is_refused():
    content = json.loads((DIRECTORY / "result.json").read_text())
    with pytest.raises(watchlearn.Conflict, match="upgrade"):
        RESULT.validate_python(content | {"format_version": 99})


@pytest.mark.parametrize(
    ("version", "message"), [(1, "has format 1,"), (FORMAT_VERSION + 1, "upgrade watchlearn")]
)
def test_an_agent_file_of_an_unsupported_format_is_refused(version, message):
    arrays = safetensors.numpy.load_file(get_agent_path("dqn"))
    file = safetensors.numpy.save(arrays | {"format_version": np.array([version])})
    with pytest.raises(watchlearn.InvalidInput, match=message):
        SavedAgent.parse(file)


def generate_corruptions(arrays):
    """Yields each variant of `arrays` that has one missing, unknown or misshapen array."""
    yield arrays | {"unexpected": np.zeros(1)}
    for name in arrays.keys() - {"description", "format_version"}:
        yield {key: array for key, array in arrays.items() if key != name}
        yield arrays | {name: np.stack([arrays[name]] * 2, axis=-1)}


@pytest.mark.parametrize("name", scenarios.ALGORITHMS)
def test_a_missing_unknown_or_misshapen_array_is_refused(name):
    saved = parse_agent(name)
    saved = SavedAgent.parse(save_agent(saved.load_for_inference(), saved.description, False))
    for arrays in generate_corruptions(saved.arrays):
        corrupt = SavedAgent.parse(encode_agent_file(arrays, saved.description))
        with pytest.raises(watchlearn.InvalidInput, match="does not match the agent: array"):
            corrupt.load_for_inference()


@pytest.mark.parametrize("name", scenarios.ALGORITHMS)
def test_a_released_file_that_lacks_weights_is_refused(name):
    arrays = safetensors.numpy.load_file(get_agent_path(name))
    weight_names = {key for key in arrays if key.endswith(".parameters")}
    clone_names = {key for key in weight_names if key.startswith("legacy.")}  # One of them is used.
    assert weight_names - clone_names
    for missing in filter(None, [*({key} for key in weight_names - clone_names), clone_names]):
        file = safetensors.numpy.save({k: a for k, a in arrays.items() if k not in missing})
        with pytest.raises(watchlearn.InvalidInput, match="is missing"):
            SavedAgent.parse(file).load_for_inference()


class ExtensionState(NamedTuple):
    log: np.ndarray
    rng: np.ndarray


def test_every_field_of_an_extension_is_saved_whatever_its_name():
    pages = capture_state(ExtensionState(np.array([1.5]), np.array([7]))).encode()
    restored = ExtensionState(np.zeros(1), np.zeros(1, np.int64))
    restore_state(restored, Checkpoint.decode(pages).arrays)
    assert (restored.log.tolist(), restored.rng.tolist()) == ([1.5], [7])
