"""Networks whose parameters and optimiser stay on a device, against the compiled ones.

Without a GPU, the device is CPU memory that the NumPy arrays do not share.
"""

import gymnasium
import numpy as np
import pytest
import torch
from resumption import run_shards, run_with_many_resumptions
from torch import nn
from torch.nn import functional

from watchlearn.models.agents import DqnSettings
from watchlearn.models.spaces import as_spaces
from watchlearn_server.networks import torch_parameters
from watchlearn_server.networks.feature_extractors import FEATURE_EXTRACTORS
from watchlearn_server.networks.flat_network import create_network
from watchlearn_server.serialization.arrays import decode_arrays
from watchlearn_server.serialization.checkpoints import capture_state, restore_state

BATCH_SIZE = 4


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if not torch.cuda.is_available():
        placement = torch_parameters.Placement(torch.device("cpu"), shares_memory=False)
        monkeypatch.setattr(torch_parameters, "select_placement", lambda name: placement)


def create_critic(seed=0):
    settings = DqnSettings(device="cuda", hidden=[5], batch_size=BATCH_SIZE, learning_rate=0.01)
    return create_network(settings, as_spaces(3, 2), 2, seed, action_size=1, has_rms_norm=True)


def take_step(network, seed):
    rng = np.random.default_rng(seed)
    for row in range(BATCH_SIZE):
        network.set_input(row, rng.normal(size=3))
        network.set_action_input(row, rng.normal(size=1))
    network.forward(BATCH_SIZE)
    network.output_gradients[:] = rng.normal(size=(BATCH_SIZE, 2))
    network.backward(BATCH_SIZE)
    network.clip_gradient_norm(2.0)
    network.apply_gradients(0.5)


def test_every_operation_matches_the_compiled_optimiser():
    network = create_critic()
    target, expected = network.create_copy(), create_critic().storage.host
    expected_target = target.storage.host._replace(values=expected.values.copy())
    for step in range(6):
        take_step(network, step)
        gradient = network.storage.tensors._flat.gradient.cpu().numpy()
        assert 0 < np.linalg.norm(gradient) <= 2.0001
        expected.gradient[:] = gradient
        expected.apply_adam_step(0.5)
        network.scale_parameters(0.9)
        expected.scale(0.9)
        target.polyak_update(network, 0.25)
        expected_target.polyak_update(expected, 0.25)
        if step == 3:
            network.reset_output_layer()
            expected.zero_from(network.output_layer_offset)
    np.testing.assert_allclose(network.get_state()["parameters"], expected.values, atol=1e-6)
    np.testing.assert_allclose(target.get_state()["parameters"], expected_target.values, atol=1e-6)
    target.copy_from(network)
    np.testing.assert_equal(target.get_weights(), network.get_weights())
    assert target.get_update_count() == 6


def assert_gradients_match(network, compute_outputs):
    """`compute_outputs` takes each layer's weights and biases. The network's inputs are set."""
    rng = np.random.default_rng(0)
    network.get_weights()[-1][0][:] = rng.normal(size=(2, 5))
    layers = [[torch.tensor(a, requires_grad=True) for a in each] for each in network.get_weights()]
    network.output_gradients[:] = rng.normal(size=(BATCH_SIZE, 2))
    expected_outputs = compute_outputs(*layers)
    expected_outputs.backward(torch.tensor(network.output_gradients))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        network.forward(BATCH_SIZE)
        network.backward(BATCH_SIZE)
    np.testing.assert_allclose(network.outputs, expected_outputs.detach(), atol=1e-4)
    gradient = network.storage.tensors._flat.gradient.cpu()
    for layout, layer in zip(network.architecture.layers, layers, strict=True):
        for actual, expected in zip(layout.get_views(gradient), layer, strict=True):
            assert expected.grad.any()
            np.testing.assert_allclose(actual, expected.grad, atol=1e-4)


def test_dense_gradients_match_autograd():
    network, inputs = create_critic(), np.random.default_rng(1).normal(size=(BATCH_SIZE, 4))
    for row, values in enumerate(inputs):
        network.set_input(row, values[:3])
        network.set_action_input(row, values[3:])

    def compute_outputs(hidden, head):
        x = functional.linear(torch.tensor(inputs).float(), *hidden)
        return functional.linear(functional.rms_norm(x, [5], eps=1e-6).relu(), *head)

    assert_gradients_match(network, compute_outputs)


def test_convolutional_gradients_match_autograd():
    shape = 2, 16, 20, 3
    settings = DqnSettings(device="cuda", conv=[[6, 4, 2]], hidden=[5], batch_size=BATCH_SIZE)
    spaces = as_spaces(gymnasium.spaces.Box(0, 255, shape, np.uint8), 2)
    network = create_network(settings, spaces, 2, seed=0)
    images = np.random.default_rng(1).integers(256, size=(BATCH_SIZE, *shape), dtype=np.uint8)
    for row, image in enumerate(images):
        network.set_input(row, image.ravel())

    def compute_outputs(convolution, hidden, head):
        x = torch.tensor(images).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
        x = functional.conv2d(x, convolution[0].permute(0, 3, 1, 2), convolution[1], 2).relu()
        x = functional.linear(x.permute(0, 2, 3, 1).flatten(1), *hidden).relu()
        return functional.linear(x, *head)

    assert_gradients_match(network, compute_outputs)


def test_training_copies_no_parameters_to_or_from_the_host():
    network = create_critic()
    take_step(network, 0)
    network.storage.host.values[:] = np.nan
    take_step(network, 1)
    assert np.isnan(network.storage.host.values).all()
    assert np.isfinite(network.outputs).all()
    assert network.is_finite()


def test_a_restored_network_continues_exactly():
    original, restored = create_critic(), create_critic(seed=1)
    take_step(restored, 9)  # Its tensors are on the device before it is restored.
    shared = restored.share_parameters()
    take_step(original, 0)
    restore_state(restored, capture_state(original).get_arrays())
    for network in original, restored:
        take_step(network, 1)
    np.testing.assert_equal(capture_state(restored).core, capture_state(original).core)
    original.set_action_input(0, np.zeros(1))
    for network in original, shared:
        network.predict(np.ones(3))
    assert shared.outputs[0].tolist() == original.outputs[0].tolist() != [0, 0]


def test_divergence_on_the_device_is_detected():
    network = create_critic()
    network.scale_parameters(np.inf)
    assert not network.is_finite()


class SequenceEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.recurrent = nn.LSTM(1, 8, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.recurrent(x[..., None])[0][:, -1]


def test_a_recurrent_module_trains_without_dropout(monkeypatch):
    """On a GPU, cuDNN refuses its backward pass in evaluation mode."""
    monkeypatch.setitem(FEATURE_EXTRACTORS, "lab/net", SequenceEncoder)
    settings = DqnSettings(device="cuda", feature_extractor="lab/net", batch_size=BATCH_SIZE)
    network = create_network(settings, as_spaces(3, 2), 2, seed=0, action_size=1)
    size = network.architecture.extractor.parameter_count
    initial_values = network.get_state()["parameters"][:size].copy()
    for step in range(2):
        take_step(network, step)
    assert (network.get_state()["parameters"][:size] != initial_values).mean() > 0.9
    network.forward(BATCH_SIZE)
    expected = network.outputs.tolist()
    network.forward(BATCH_SIZE)
    assert network.outputs.tolist() == expected


@pytest.mark.long
def test_a_job_on_the_device_resumes():
    agents = {"dqn": {"device": "cuda", "target_sync": 10}}
    spec = {"env": "cartpole", "steps": 300, "eval": {"every": 100, "episodes": 1}}
    _, (expected_file,), _ = run_shards(spec | {"agents": agents}, resume=False)
    _, (actual_file,), resume_count = run_with_many_resumptions(spec | {"agents": agents})
    assert resume_count >= 3
    actual, expected = decode_arrays(actual_file), decode_arrays(expected_file)
    tolerance = 1e-4 if torch.cuda.is_available() else 0  # A GPU may sum in any order.
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)
