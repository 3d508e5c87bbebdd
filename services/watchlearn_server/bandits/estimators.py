"""Estimators of a teacher's success and failure counts from a window of its pulls.

A trained network is stored in the cache directory, keyed by a hash of its `TrainingConfig`.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from watchlearn.models.bandits import Design, Payoffs
from watchlearn_server.bandits.simulation import (
    UNOBSERVED,
    PullHistory,
    draw_payoffs,
    simulate_teacher,
)
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.jit import Generator, cache

TRAINED_ESTIMATORS = ("choice-only", "choice-reward")
MAX_TRAINING_RUNS = 100_000
RUNS_PER_CHUNK = 2000
MAX_EXAMPLES = 2_400_000  # Runs times arms: a design with many arms needs fewer runs.
EPOCHS = 4
BATCH_SIZE = 256
MAX_LEARNING_RATE = 0.005
_torch_seed_lock = threading.Lock()


class TrainingConfig(BaseModel):
    """The distribution of training windows, and the architecture. Its JSON is the cache key."""

    payoffs: list[Payoffs]
    pulls: int
    max_experience: int = Field(serialization_alias="most_experience")
    """Windows start after 0 to this many earlier pulls."""
    network: str = "equivariant"
    ragged: bool = False  # If true, windows have 1 to `pulls` pulls, and some hidden rewards.

    @staticmethod
    def from_design(design: Design, **options: Any) -> TrainingConfig:
        max_experience = max(design.teachers.values())
        return TrainingConfig(
            payoffs=design.arms, pulls=design.pulls, max_experience=max_experience, **options
        )

    @property
    def arm_count(self) -> int:
        return sum(group.arms for group in self.payoffs)


def estimate_naive_counts(window: PullHistory, arm_count: int) -> Float64Array:
    """Count the teacher's pulls directly. An unobserved reward counts as a success."""
    return PullHistory(window.arms, np.abs(window.rewards)).count_outcomes(arm_count)


class Estimator:
    def __init__(self, name: str, config: TrainingConfig) -> None:
        self.name, self._config = name, config
        self._network: Any = None

    def prepare(self) -> Iterator[float]:
        """Load the network from the cache, or train it and yield the progress from 0 to 1."""
        if self.name not in TRAINED_ESTIMATORS or self._network is not None:
            return
        import safetensors.torch
        import torch

        from watchlearn_server.bandits.networks import NETWORKS

        torch.set_num_threads(1)  # Makes the summation order independent of the core count.
        config = self._config
        with _torch_seed_lock, torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            network = NETWORKS[config.network](
                config.arm_count, config.pulls, self.name == "choice-reward"
            )
        cache_key = f"{self.name} {config.model_dump_json(by_alias=True)}"
        digest = hashlib.sha256(cache_key.encode()).hexdigest()
        path = cache.get_directory() / "estimators" / f"{digest[:16]}.safetensors"
        if path.exists():
            network.load_state_dict(safetensors.torch.load_file(path))
        else:
            yield from _train_network(network, config)
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
            safetensors.torch.save_file(network.state_dict(), temporary_path)
            temporary_path.replace(path)
        self._network = network.requires_grad_(False)

    def estimate(self, window: PullHistory) -> Float64Array:
        """Return [run, arm, (successes, failures)]. `prepare` must have run to completion."""
        if self.name == "naive":
            return estimate_naive_counts(window, self._config.arm_count)
        if self.name == "no-watching" or len(window.arms) == 0:
            return np.zeros((len(window.arms), self._config.arm_count, 2))
        counts: Float64Array = (
            self._network(self._network.encode(window)).clamp(min=0).double().numpy()
        )
        return counts


def _generate_examples(
    config: TrainingConfig, encode: Callable[[PullHistory], Any]
) -> Iterator[tuple[Any, Float64Array]]:
    numpy_rng, rng = np.random.default_rng(0), Generator.from_labels("estimator")
    chunk_count = min(MAX_TRAINING_RUNS, MAX_EXAMPLES // config.arm_count) // RUNS_PER_CHUNK
    # Each chunk has one start and one length, so these are spread evenly over the chunks.
    starts = np.linspace(0, config.max_experience, chunk_count).round().astype(int)
    lengths = np.linspace(0.51, config.pulls + 0.49, chunk_count).round().astype(int)
    lengths = numpy_rng.permutation(lengths)
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        pulls = length if config.ragged else config.pulls
        window, counts = simulate_teacher(
            draw_payoffs(config.payoffs, RUNS_PER_CHUNK, numpy_rng), start, pulls, rng
        )
        if config.ragged:
            # The range exceeds [0, 1] so that many windows hide no rewards, and some hide all.
            hidden_fraction = numpy_rng.uniform(-1, 1.5, (RUNS_PER_CHUNK, 1))
            window.rewards[numpy_rng.random(window.rewards.shape) < hidden_fraction] = UNOBSERVED
        yield encode(window), counts


def _train_network(network: Any, config: TrainingConfig) -> Iterator[float]:
    """Minimise the MSE to the teacher's counts at the window's end, excluding the prior."""
    import torch

    chunks = []
    for encoded, counts in _generate_examples(config, network.encode):
        chunks.append((encoded, torch.from_numpy(counts).float()))
        yield 0.0
    inputs, targets = (torch.cat(tensors) for tensors in zip(*chunks, strict=True))
    shuffle_rng = torch.Generator().manual_seed(0)
    batches = [
        batch
        for _ in range(EPOCHS)
        for batch in torch.split(torch.randperm(len(inputs), generator=shuffle_rng), BATCH_SIZE)
    ]
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, MAX_LEARNING_RATE, total_steps=len(batches)
    )
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        loss: Any = torch.nn.functional.mse_loss(network(inputs[batch]), targets[batch])
        loss.backward()
        optimizer.step()
        scheduler.step()
        yield step / len(batches)
