"""Maximisation of a log-likelihood over the unit cube, by the Nelder-Mead method.

The method needs no gradient, which UCB and some social rules lack, and it is compiled because a
fit makes thousands of searches. It moves in angles whose squared sines are the unit coordinates,
so that it can reach the bounds and cannot leave them.
"""

import math
from typing import NamedTuple

import numpy as np

from watchlearn_server.bandits.likelihood import Objective, evaluate_points
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.jit import bind, copy_into, jit_struct

NO_COORDINATE = -1
INITIAL_STEP = 0.2  # In radians.
MAX_ITERATIONS_PER_DIMENSION = 200
MAX_REFINEMENTS = 10
COARSE_TOLERANCE, FINE_TOLERANCE = 3e-3, 1e-6  # Of the spread of the simplex's log-likelihoods.
CANDIDATES_PER_DIMENSION = 24


@jit_struct
class Simplex(NamedTuple):
    objective: Objective
    row_count: int
    prior_weight: float  # 0 for maximum likelihood; 1 adds a Beta(2, 2) prior on each coordinate.
    vertices: Float64Array  # [vertex, coordinate], in angles.
    scores: Float64Array
    centroid: Float64Array
    candidate: Float64Array
    point: Float64Array

    def evaluate(self, angles: Float64Array) -> float:
        log_prior = 0.0
        for i in range(len(angles)):
            unit = self.point[i] = math.sin(angles[i]) ** 2
            if self.prior_weight > 0:
                log_prior += self.prior_weight * math.log(unit * (1 - unit) + 1e-300)
        return log_prior + self.objective.compute_log_likelihood(self.point, 0, self.row_count)

    def try_step(self, vertex: int, factor: float) -> float:
        """Score `centroid + factor * (vertex - centroid)`, which replaces a worse `vertex`."""
        for i in range(len(self.centroid)):
            offset = self.vertices[vertex, i] - self.centroid[i]
            self.candidate[i] = self.centroid[i] + factor * offset
        score = self.evaluate(self.candidate)
        if score > self.scores[vertex]:
            self.scores[vertex] = score
            copy_into(self.candidate, self.vertices[vertex])
        return score

    def initialise(self, start: Float64Array, fixed: int) -> int:
        """Build a simplex that spans every coordinate but `fixed`, and return its vertex count."""
        vertex_count = 0
        for moved in range(-1, len(start)):
            if moved < 0 or moved != fixed:
                for i in range(len(start)):
                    angle = math.asin(math.sqrt(start[i]))
                    self.vertices[vertex_count, i] = angle + (INITIAL_STEP if i == moved else 0.0)
                self.scores[vertex_count] = self.evaluate(self.vertices[vertex_count])
                vertex_count += 1
        return vertex_count

    def rank_vertices(self, vertex_count: int) -> tuple[int, int, float]:
        """Return the best vertex, the worst vertex, and the second worst score."""
        best = worst = 0
        for vertex in range(vertex_count):
            best = vertex if self.scores[vertex] > self.scores[best] else best
            worst = vertex if self.scores[vertex] < self.scores[worst] else worst
        second_worst_score = self.scores[best]
        for vertex in range(vertex_count):
            if vertex != worst:
                second_worst_score = min(second_worst_score, self.scores[vertex])
        return best, worst, second_worst_score

    def update_centroid(self, vertex_count: int, excluded: int) -> None:
        for i in range(len(self.centroid)):
            total = 0.0
            for vertex in range(vertex_count):
                total += self.vertices[vertex, i] if vertex != excluded else 0.0
            self.centroid[i] = total / (vertex_count - 1)

    def shrink(self, vertex_count: int, best: int) -> None:
        for vertex in range(vertex_count):
            for i in range(len(self.centroid)):
                self.vertices[vertex, i] = (self.vertices[vertex, i] + self.vertices[best, i]) / 2
            self.scores[vertex] = self.evaluate(self.vertices[vertex])

    def maximise(self, point: Float64Array, fixed: int, tolerance: float, target: float) -> float:
        """Move `point` to a local maximum, or to a score above `target`, and return its score."""
        vertex_count = self.initialise(point, fixed)
        for _ in range(MAX_ITERATIONS_PER_DIMENSION * len(point)):
            best, worst, second_worst_score = self.rank_vertices(vertex_count)
            best_score = self.scores[best]
            if best_score - self.scores[worst] < tolerance or best_score > target:
                break
            self.update_centroid(vertex_count, worst)
            reflected_score = self.try_step(worst, -1.0)
            if reflected_score > best_score:
                self.try_step(worst, 2.0)
            elif reflected_score <= second_worst_score:
                worst_score = self.scores[worst]
                if self.try_step(worst, 0.5) <= worst_score:
                    self.shrink(vertex_count, best)
        score = self.evaluate(self.vertices[self.rank_vertices(vertex_count)[0]])
        copy_into(self.point, point)
        return score


class Optimizer:
    def __init__(
        self, objective: Objective, row_count: int, dimension: int, use_prior: bool = False
    ) -> None:
        self._objective, self._row_count, self._dimension = objective, row_count, dimension
        simplex = Simplex(
            objective,
            row_count,
            prior_weight=float(use_prior),
            vertices=np.zeros((dimension + 1, dimension)),
            scores=np.zeros(dimension + 1),
            centroid=np.zeros(dimension),
            candidate=np.zeros(dimension),
            point=np.zeros(dimension),
        )
        self._maximise = bind(Simplex.maximise, simplex)

    def select_starts(self, start_count: int, rng: np.random.Generator) -> Float64Array:
        """Return the `start_count` most likely of many random points."""
        candidate_count = max(CANDIDATES_PER_DIMENSION * self._dimension, 4 * start_count)
        points, scores = rng.random((candidate_count, self._dimension)), np.zeros(candidate_count)
        bind(evaluate_points, self._objective)(points, self._row_count, scores)
        return points[np.argsort(-scores)[:start_count]]

    def find_maximum(self, starts: Float64Array) -> tuple[Float64Array, float]:
        """Search from each start. Then restart from the best point, until it stops improving."""
        points = starts.copy()
        scores = [self._maximise(p, NO_COORDINATE, COARSE_TOLERANCE, math.inf) for p in points]
        point, score = points[np.argmax(scores)], max(scores)
        for _ in range(MAX_REFINEMENTS):
            previous_score = score
            score = self._maximise(point, NO_COORDINATE, FINE_TOLERANCE, math.inf)
            if score - previous_score < COARSE_TOLERANCE:
                break
        return point, score

    def can_exceed(self, target: float, start: Float64Array, coordinate: int, unit: float) -> bool:
        """Whether the profile log-likelihood with `coordinate` fixed at `unit` exceeds `target`."""
        point = start.copy()
        point[coordinate] = unit
        return self._maximise(point, coordinate, COARSE_TOLERANCE, target) > target
