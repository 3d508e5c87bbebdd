"""Whole updates of SAC, PPO and regression cloning, against torch's autograd."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal
from torch_twins import (
    assert_same_gradients,
    assert_same_weights,
    build_agent,
    create_twin,
    take_step,
)

from watchlearn_server.agents.clone import Clone
from watchlearn_server.agents.ppo_learner import PpoLearner
from watchlearn_server.agents.sac_learner import SacLearner
from watchlearn_server.buffers.demonstrations import Demonstrations, TeacherBufferOptions
from watchlearn_server.buffers.replay import NO_OUTPUT, Transition
from watchlearn_server.jit import Generator, bind

# Inputs, hidden layers, action components and batch size.
SHAPES = [(11, [64, 64], 3, 128), (2, [], 1, 5), (37, [65, 7, 130], 40, 33)]


def draw_sac_noise(rng, batch_size, action_size):
    """Replays the learner's generator: the batch's rows, and then two batches of noise."""
    rng = Generator(rng.state.copy())
    with np.errstate(over="ignore"):
        for _ in range(batch_size):
            rng.uniform()
        noise = [rng.normal() for _ in range(2 * batch_size * action_size)]
    return torch.tensor(noise).float().reshape(2, batch_size, action_size)


def sample_squashed(actor, observations, noise):
    mean, log_std = actor(observations).chunk(2, dim=1)
    std = log_std.clamp(-10, 2).exp()
    sample = mean + std * noise
    action = sample.tanh()
    jacobian = (1 - action**2 + 1e-6).log()
    return action, (Normal(mean, std).log_prob(sample) - jacobian).sum(1)


def compute_min_q(critics, observations, actions):
    inputs = torch.cat([observations, actions], 1)
    return torch.minimum(*(critic(inputs)[:, 0] for critic in critics))


@pytest.mark.parametrize("critic_norm", [False, True])
@pytest.mark.parametrize(("inputs", "hidden", "action_size", "batch_size"), SHAPES)
def test_sac_updates_match_torch(inputs, hidden, action_size, batch_size, critic_norm):
    settings = {"hidden": hidden, "batch_size": batch_size, "critic_norm": critic_norm}
    settings |= {"tau": 0.1, "initial_temperature": 0.3, "learning_rate": 1e-3}
    box = spaces.Box(-1, 1, (action_size,))
    learner = build_agent(inputs, box, algorithm="sac", target_entropy=-1, **settings).learner
    actor = create_twin(learner.actor, seed=0)
    critics = [create_twin(critic, seed) for seed, critic in enumerate(learner.critics, 1)]
    targets = copy.deepcopy(critics)
    for target, critic in zip(learner.target_critics, learner.critics, strict=True):
        target.copy_from(critic)
    log_temperature = torch.tensor([0.3]).log().requires_grad_()
    actor_adam = torch.optim.Adam(actor.parameters(), 1e-3)
    critic_adam = torch.optim.Adam([p for critic in critics for p in critic.parameters()], 1e-3)
    temperature_adam = torch.optim.Adam([log_temperature], 1e-3)
    replay, rng = learner.replay, np.random.default_rng(0)
    for _ in range(50):
        transition = Transition(
            reward=rng.normal(), discount=rng.choice([0, 0.9]), extra_output=NO_OUTPUT
        )
        observation, next_observation = rng.normal(size=(2, inputs))
        replay.add(observation, rng.uniform(-1, 1, action_size), transition, next_observation, [])
    for _ in range(4):
        noise = draw_sac_noise(learner.rng, batch_size, action_size)
        losses = bind(SacLearner.update, learner)()
        columns = replay.observations, replay.actions, replay.next_observations
        columns += replay.transitions.reward, replay.transitions.discount
        observations, actions, next_observations, rewards, discounts = (
            torch.tensor(column[learner.batch_rows]).float() for column in columns
        )
        temperature = log_temperature.exp().detach()
        with torch.no_grad():
            next_actions, log_probability = sample_squashed(actor, next_observations, noise[0])
            next_values = compute_min_q(targets, next_observations, next_actions)
            td_targets = rewards + discounts * (next_values - temperature * log_probability)
        critic_inputs = torch.cat([observations, actions], 1)
        critic_loss = sum(
            (critic(critic_inputs)[:, 0] - td_targets).square().mean() for critic in critics
        )
        take_step(critic_loss, critic_adam)
        for index, (critic, target) in enumerate(zip(critics, targets, strict=True)):
            for parameter, source in zip(target.parameters(), critic.parameters(), strict=True):
                parameter.data.lerp_(source.data, 0.1)
            assert_same_gradients(learner.critics[index], critic)
            assert_same_weights(learner.critics[index], critic)
            assert_same_weights(learner.target_critics[index], target)
        actions, log_probability = sample_squashed(actor, observations, noise[1])
        actor_loss = (
            temperature * log_probability - compute_min_q(critics, observations, actions)
        ).mean()
        take_step(actor_loss, actor_adam)
        assert_same_gradients(learner.actor, actor)
        assert_same_weights(learner.actor, actor)
        take_step(
            -log_temperature[0] * (log_probability.detach().mean() - action_size), temperature_adam
        )
        assert learner.log_temperature.values[0] == pytest.approx(log_temperature.item(), abs=1e-5)
        assert losses == pytest.approx((critic_loss.item(), actor_loss.item()), rel=1e-3)


def fill_rollout(rollout, rng, step_count, is_continuous):
    """Two interleaved environments. Returns the index of each step's successor, or None."""
    last_positions, successors = [-1, -1], [None] * step_count
    for _ in range(step_count):
        env_index, mask = rng.integers(2), rng.random(rollout.masks.shape[1]) < 0.7
        if is_continuous:
            action = rng.normal(size=rollout.actions.shape[1])
        else:
            action = rng.integers(len(mask), size=1)
            mask[action] = True
        observation, next_observation = rng.normal(size=(2, rollout.observations.shape[1]))
        ending, previous = (
            rng.choice(["", "terminated", "truncated"], p=[0.8, 0.1, 0.1]),
            last_positions[env_index],
        )
        discount = 0 if ending == "terminated" else 0.9
        position = rollout.add(
            observation, mask, action, rng.normal(), discount, next_observation, previous
        )
        if previous >= 0:
            successors[previous] = position
        last_positions[env_index] = -1 if ending else position
    return successors


@pytest.mark.parametrize("is_continuous", [False, True])
@pytest.mark.parametrize(("inputs", "hidden", "action_size"), [shape[:3] for shape in SHAPES])
def test_ppo_updates_match_torch(inputs, hidden, action_size, is_continuous):
    """Each epoch is one batch, so the order of the shuffle does not matter."""
    step_count, epochs = 60, 6
    settings = {"hidden": hidden, "batch_size": step_count, "epochs": epochs, "clip_range": 0.01}
    settings |= {
        "entropy_weight": 0.05,
        "learning_rate": 1e-3,
        "initial_std": 0.7,
        "gae_lambda": 0.8,
    }
    space = spaces.Box(-1, 1, (action_size,)) if is_continuous else action_size + 1
    learner = build_agent(inputs, space, algorithm="ppo", max_gradient_norm=0.1, **settings).learner
    actor, critic = create_twin(learner.actor, seed=0), create_twin(learner.critic, seed=1)
    log_std = torch.full((action_size,), 0.7).log().requires_grad_()
    actor_adam = torch.optim.Adam([*actor.parameters(), log_std], 1e-3)
    critic_adam = torch.optim.Adam(critic.parameters(), 1e-3)
    rollout = learner.rollout
    successors = fill_rollout(rollout, np.random.default_rng(0), step_count, is_continuous)
    columns = rollout.observations, rollout.masks, rollout.actions, rollout.next_observations
    columns += rollout.steps.reward.astype(np.float32), rollout.steps.discount.astype(np.float32)
    observations, masks, actions, next_observations, rewards, discounts = (
        torch.tensor(column[:step_count]) for column in columns
    )

    def evaluate_actions():
        if is_continuous:
            distribution = Normal(actor(observations), log_std.exp())
            return distribution.log_prob(actions).sum(1), distribution.entropy().sum(1)
        distribution = Categorical(logits=actor(observations).masked_fill(~masks, -1e9))
        return distribution.log_prob(actions[:, 0]), distribution.entropy()

    with torch.no_grad():
        values, old_log_probability = critic(observations)[:, 0], evaluate_actions()[0]
        advantages = 0.5 * rewards + discounts * critic(next_observations)[:, 0] - values
        for index in reversed(range(step_count)):
            if successors[index] is not None:
                advantages[index] += discounts[index] * 0.8 * advantages[successors[index]]
    returns = values + advantages
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
    for _ in range(epochs):
        log_probability, entropy = evaluate_actions()
        ratio = (log_probability - old_log_probability).exp()
        surrogate = torch.minimum(ratio * advantages, ratio.clamp(0.99, 1.01) * advantages)
        take_step(-(surrogate + 0.05 * entropy).mean(), actor_adam, 0.1, actor.parameters())
        critic_loss = (critic(observations)[:, 0] - returns).square().mean()
        take_step(critic_loss, critic_adam, 0.1, critic.parameters())
    assert ((ratio - 1).abs() > 0.01).any(), "the clipping must take part"

    bind(PpoLearner.update, learner)(0.5)
    for network, model in (learner.actor, actor), (learner.critic, critic):
        assert_same_gradients(network, model)
        assert_same_weights(network, model, tolerance=1e-4)
    if is_continuous:
        np.testing.assert_allclose(learner.distribution.log_std.values, log_std.detach(), atol=1e-5)
    assert rollout.get_size() == 0


@pytest.mark.parametrize(("inputs", "hidden", "action_size", "batch_size"), SHAPES)
def test_regression_cloning_matches_torch(inputs, hidden, action_size, batch_size):
    rng = np.random.default_rng(0)
    observations = 10 * rng.normal(size=(50, inputs)).astype(np.float32)
    actions = rng.normal(size=(50, action_size)).clip(-1, 1).astype(np.float32)
    sources = [
        (TeacherBufferOptions(50), Demonstrations(observations, actions, np.zeros(50, np.int64)))
    ]
    settings = {"hidden": hidden, "batch_size": batch_size, "clone_learning_rate": 1e-3}
    agent = build_agent(
        inputs, spaces.Box(-1, 1, (action_size,)), sources, algorithm="bc", **settings
    )
    clone, model = agent.clone, create_twin(agent.clone.network, seed=0)
    adam = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(4):
        actual_loss = bind(Clone.update, clone, agent.demonstrations)(np.array([50]), 1.0)
        outputs = model(torch.tensor(clone.network.backend.activations[:batch_size, :inputs]))
        targets = torch.tensor(clone.batch_actions)
        is_saturated = (targets.abs() == 1) & (outputs * targets > 1)
        loss = torch.where(is_saturated, 0, outputs - targets).square().sum(1).mean()
        take_step(loss, adam)
        assert actual_loss == pytest.approx(loss.item(), rel=1e-4)
        assert_same_gradients(clone.network, model)
        assert_same_weights(clone.network, model)
