"""Networks that predict a teacher's success and failure counts from a window of its pulls."""

import numpy as np
import torch
from torch import nn

from watchlearn_server.bandits.simulation import PullHistory


class PaperNetwork(nn.Module):
    """One hidden layer of 1,024 units, on the one-hot choices and optionally the rewards."""

    def __init__(self, arm_count: int, window_length: int, uses_rewards: bool) -> None:
        super().__init__()
        self.arm_count, self.uses_rewards = arm_count, uses_rewards
        input_size = window_length * (arm_count + uses_rewards)
        self.layers = nn.Sequential(
            nn.Linear(input_size, 1024), nn.ReLU(), nn.Linear(1024, 2 * arm_count)
        )

    def encode(self, window: PullHistory) -> torch.Tensor:
        choices = (window.arms[..., None] == np.arange(self.arm_count)).reshape(
            len(window.arms), -1
        )
        return torch.from_numpy(
            np.hstack([choices, window.rewards == 1]) if self.uses_rewards else choices
        )

    def forward(self, encoded: torch.Tensor) -> torch.Tensor:
        counts: torch.Tensor = self.layers(encoded.float())
        return counts.view(len(encoded), self.arm_count, 2)


class EquivariantNetwork(nn.Module):
    """A permutation-equivariant network: one MLP shared by the arms, with mean pooling over them.

    Permuting the arms permutes the outputs, so the parameter count is independent of the design.
    Windows may differ in length, and are padded on the left.
    """

    HIDDEN_SIZE = 32
    DECAY_RATES = (0.0, 0.5, 0.8, 0.95)  # Of the exponential moving averages of the choices.

    def __init__(self, arm_count: int, window_length: int, uses_rewards: bool) -> None:
        super().__init__()
        self.arm_count = arm_count
        self.window_length = window_length
        self.uses_rewards = uses_rewards
        # The layers' attribute names are the keys of the cached state dict.
        self.each = nn.Sequential(
            nn.Linear(len(self.DECAY_RATES) + 4 + 3 * uses_rewards, self.HIDDEN_SIZE), nn.ReLU()
        )
        self.own = nn.Linear(self.HIDDEN_SIZE, self.HIDDEN_SIZE)
        self.pooled = nn.Linear(self.HIDDEN_SIZE, self.HIDDEN_SIZE)
        self.out = nn.Sequential(nn.ReLU(), nn.Linear(self.HIDDEN_SIZE, 2))

    def encode(self, window: PullHistory) -> torch.Tensor:
        age = np.arange(window.arms.shape[1])[::-1]
        pull_counts = window.sum_by_arm(np.ones(len(age)), self.arm_count)
        total_pulls = np.broadcast_to(pull_counts.sum(axis=1, keepdims=True), pull_counts.shape)
        repeat_counts = window.sum_by_arm(np.diff(window.arms, append=-2) == 0, self.arm_count)
        features = [
            window.sum_by_arm((1 - decay) * decay**age, self.arm_count)
            for decay in self.DECAY_RATES
        ]
        features += [
            pull_counts / self.window_length,
            np.log1p(pull_counts),
            repeat_counts / self.window_length,
            total_pulls / self.window_length,
        ]
        if self.uses_rewards:
            successes, failures = np.moveaxis(window.count_outcomes(self.arm_count), -1, 0)
            posterior_mean = (1 + successes) / (2 + successes + failures)
            features += [
                successes / self.window_length,
                failures / self.window_length,
                posterior_mean,
            ]
        return torch.from_numpy(np.stack(features, axis=-1, dtype=np.float32))

    def forward(self, encoded: torch.Tensor) -> torch.Tensor:
        hidden = self.each(encoded)
        counts: torch.Tensor = self.out(
            self.own(hidden) + self.pooled(hidden.mean(1, keepdim=True))
        )
        return counts * self.window_length


NETWORKS = {"paper": PaperNetwork, "equivariant": EquivariantNetwork}
