"""torch models with the weights of compiled networks, to check gradients and updates against."""

import numpy as np
import torch

from watchlearn.models.agents import AGENT_SPEC
from watchlearn.models.spaces import as_spaces
from watchlearn_server.agents import presets
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.agents.registry import create_agent
from watchlearn_server.buffers.demonstrations import create_demonstration_buffer


def build_agent(observation_space, action_space, sources=(), **settings):
    spaces = as_spaces(observation_space, action_space)
    given = AGENT_SPEC.validate_python({"scale_observations": False} | settings)
    resolved = presets.resolve_settings(given, presets.TaskInfo(spaces), "")
    demonstrations = create_demonstration_buffer(sources, spaces, seed=0)
    return create_agent(resolved, AgentContext(spaces, demonstrations, seed=0))


def get_views(network, flat):
    return [view for layer in network.architecture.layers for view in layer.get_views(flat)]


def create_twin(network, seed):
    """Gives the network random weights, and returns the same function in torch."""
    torch.manual_seed(seed)
    modules = []
    for layer in network.architecture.dense_layers:
        if modules and network.architecture.has_rms_norm:
            modules.append(torch.nn.RMSNorm(layer.shape[1], eps=1e-6, elementwise_affine=False))
        modules += [torch.nn.ReLU()] * bool(modules)
        modules.append(torch.nn.Linear(layer.shape[1], layer.shape[0]))
    model = torch.nn.Sequential(*modules)
    views = get_views(network, network.parameters.values)
    for view, parameter in zip(views, model.parameters(), strict=True):
        view[...] = parameter.detach().numpy()
    return model


def take_step(loss, optimizer, max_norm=None, clipped=()):
    optimizer.zero_grad()
    loss.backward()
    if max_norm:
        torch.nn.utils.clip_grad_norm_(clipped, max_norm)
    optimizer.step()


def assert_same_weights(network, model, tolerance=3e-5):
    """One Adam step moves a weight by about the learning rate, 1e-3."""
    views = get_views(network, network.parameters.values)
    for view, parameter in zip(views, model.parameters(), strict=True):
        np.testing.assert_allclose(view, parameter.detach(), atol=tolerance)


def assert_same_gradients(network, model):
    views = get_views(network, network.parameters.gradient)
    for view, parameter in zip(views, model.parameters(), strict=True):
        np.testing.assert_allclose(view, parameter.grad, rtol=2e-3, atol=3e-6)
