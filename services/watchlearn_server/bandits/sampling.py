"""Beta variate generation, which dominates the cost of Thompson sampling."""

import math

from watchlearn_server.jit import Generator, inline, jitable


@jitable
def sample_beta(a: float, b: float, rng: Generator) -> float:
    """Sample Beta(a, b) for a, b >= 1. The common cases a == 1 and b == 1 need no gamma variate."""
    if a == 1:
        return 1 - _sample_max_uniform(b, rng)
    if b == 1:
        return _sample_max_uniform(a, rng)
    x, y = _sample_normal_pair(rng)
    gamma_a = _sample_gamma(a, x, rng)
    return gamma_a / (gamma_a + _sample_gamma(b, y, rng))


@inline
def _sample_max_uniform(count: float, rng: Generator) -> float:
    """Sample Beta(count, 1), which for an integer is the maximum of `count` uniform variates."""
    uniform_sample = rng.uniform()
    if count == 1:
        return uniform_sample
    if count == 2:
        return max(uniform_sample, rng.uniform())
    if count == 3:
        return max(uniform_sample, rng.uniform(), rng.uniform())
    return math.exp(math.log(1 - uniform_sample) / count)


@inline
def _sample_normal_pair(rng: Generator) -> tuple[float, float]:
    """Sample two standard normal variates by Marsaglia's polar method."""
    while True:
        x, y = 2 * rng.uniform() - 1, 2 * rng.uniform() - 1
        squared = x * x + y * y
        if 0 < squared < 1:
            scale = math.sqrt(-2 * math.log(squared) / squared)
            return x * scale, y * scale


@inline
def _sample_gamma(shape: float, normal: float, rng: Generator) -> float:
    """Sample Gamma(shape) by Marsaglia and Tsang (2000), with `normal` as the first proposal."""
    d = shape - 1 / 3
    c = 1 / math.sqrt(9 * d)
    while True:
        v, u, squared = (1 + c * normal) ** 3, 1 - rng.uniform(), normal * normal
        if v > 0 and (
            u < 1 - 0.0331 * squared * squared
            or math.log(u) < squared / 2 + d * (1 - v + math.log(v))
        ):
            return d * v
        normal = _sample_normal_pair(rng)[0]
