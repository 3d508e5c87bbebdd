"""The compiled network, losses and Adam against torch."""

import copy

import numpy as np
import pytest
import torch

from helpers import create_test_agent
from watchlearn_server.agents.clone import Clone
from watchlearn_server.agents.dqn_learner import DqnLearner
from watchlearn_server.buffers.replay import NO_OUTPUT, Transition
from watchlearn_server.jit import bind

SHAPES = [
    (4, [24, 24], 2, 64),
    (2, [], 8, 5),
    (3, [1], 1, 1),
    (37, [65, 7, 130, 16], 19, 33),
    (5, [256, 256], 3, 128),
]


def get_views(network, flat):
    """In the order and the shapes of torch's parameters."""
    return [view for layer in network.architecture.layers for view in layer.get_views(flat)]


def create_torch_copy(network):
    """Gives the network random weights, and returns a torch model with the same."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*reversed(layer.shape)) for layer in network.architecture.layers]
    model = torch.nn.Sequential(*(each for layer in layers for each in (layer, torch.nn.ReLU())))
    views = get_views(network, network.parameters.values)
    for view, parameter in zip(views, model.parameters(), strict=True):
        view[...] = parameter.detach().numpy()
    return model[:-1]


def step_and_compare(loss, expected_loss, adam, model, network):
    assert loss == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-6)
    adam.zero_grad()
    expected_loss.backward()
    adam.step()
    gradients = get_views(network, network.parameters.gradient)
    weights = get_views(network, network.parameters.values)
    for gradient, weight, expected in zip(gradients, weights, model.parameters(), strict=True):
        np.testing.assert_allclose(gradient, expected.grad, rtol=1e-3, atol=2e-6)
        np.testing.assert_allclose(weight, expected.detach(), atol=2e-5)  # A step is about 1e-3.


@pytest.mark.parametrize(("input_count", "hidden", "action_count", "batch_size"), SHAPES)
def test_dqn_updates_match_torch(input_count, hidden, action_count, batch_size):
    """Equation 1, with masks, across target updates and a replay buffer that wraps around."""
    settings = {"hidden": hidden, "batch_size": batch_size, "replay_size": 40, "target_sync": 3}
    learner = create_test_agent(
        input_count, action_count, scale_observations=False, **settings
    ).learner
    model, replay, rng = create_torch_copy(learner.online), learner.replay, np.random.default_rng(0)
    learner.target.copy_from(learner.online)
    target, adam = copy.deepcopy(model), torch.optim.Adam(model.parameters(), lr=0.001)
    for update in range(1, 9):
        for _ in range(15):
            mask = rng.random(action_count) < 0.5
            mask[rng.integers(action_count)] = True
            discount, action = rng.choice([0, 0.9]), np.array([rng.integers(action_count)])
            transition = Transition(reward=rng.normal(), discount=discount, extra_output=NO_OUTPUT)
            observation, next_observation = rng.normal(size=(2, input_count))
            replay.add(observation, action, transition, next_observation, mask)
        loss = bind(DqnLearner.update, learner)()
        rows = learner.batch_rows
        rewards, discounts = (
            torch.tensor(replay.transitions[name][rows]) for name in ("reward", "discount")
        )
        next_q_values = target(torch.tensor(replay.next_observations[rows])).detach()
        is_masked = ~torch.tensor(replay.next_masks[rows])
        td_targets = rewards + discounts * next_q_values.masked_fill(is_masked, -torch.inf).amax(1)
        q_values = model(torch.tensor(replay.observations[rows]))
        td_errors = td_targets - q_values[range(batch_size), replay.actions[rows, 0]]
        step_and_compare(loss, td_errors.square().mean(), adam, model, learner.online)
        if update % 3 == 0:
            target.load_state_dict(model.state_dict())


@pytest.mark.parametrize(("input_count", "hidden", "action_count", "batch_size"), SHAPES)
def test_cloning_matches_torch(input_count, hidden, action_count, batch_size):
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(size=(50, input_count)), rng.integers(action_count, size=50)
    settings = {"hidden": hidden, "batch_size": batch_size, "scale_observations": False}
    demonstrated = observations, actions, [0] * 50
    agent = create_test_agent(input_count, action_count, demonstrated, algorithm="bc", **settings)
    clone, buffer = agent.clone, agent.demonstrations
    model = create_torch_copy(clone.network)
    adam = torch.optim.Adam(model.parameters(), lr=0.001)
    for _ in range(4):
        loss = bind(Clone.update, clone, buffer)(np.array([50]), 1.0)
        inputs = clone.network.backend.activations[:batch_size, :input_count].copy()
        rows = [np.flatnonzero((buffer.observations == row).all(axis=1))[0] for row in inputs]
        logits, labels = model(torch.tensor(inputs)), torch.tensor(actions[rows])
        expected_loss = torch.nn.functional.cross_entropy(logits, labels)
        step_and_compare(loss, expected_loss, adam, model, clone.network)
