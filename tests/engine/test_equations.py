"""Each of the paper's equations, against values that were calculated separately."""

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from helpers import create_test_agent, create_vector
from watchlearn_server.agents.dqn_learner import DqnLearner
from watchlearn_server.agents.sldrl import equations
from watchlearn_server.buffers.replay import NO_OUTPUT, Transition
from watchlearn_server.jit import Generator, bind
from watchlearn_server.networks.normalization import Normalizer, RunningMoments


def test_equation_1_bellman_error():
    learner = create_test_agent(1, 2, hidden=[], batch_size=1, scale_observations=False).learner
    learner.online.get_weights()[0][1][:] = 1, 2
    learner.target.get_weights()[0][1][:] = 10, 4
    transition = Transition(reward=3.0, discount=0.5, extra_output=NO_OUTPUT)
    learner.replay.add(
        create_vector(0), np.array([1]), transition, create_vector(0), np.array([True, True])
    )
    # The loss is (3 + 0.5 * 10 - 2) ** 2, and its derivative by Q(s, 1) is -2 * 6.
    assert bind(DqnLearner.update, learner)() == 36
    (layer,) = learner.online.architecture.layers
    _, bias_gradients = layer.get_views(learner.online.parameters.gradient)
    assert bias_gradients.tolist() == [0, -12]


@pytest.mark.parametrize(
    ("values", "expected"),
    [((1, 2, 4), 0.562335), ((0, 0, 5), 0), ((7, 7, 7, 7), 1.386294), ((-3, 1, 1), 0.693147)],
)
def test_equation_2_entropy(values, expected):
    # (1, 2, 4) normalises to (0, 1/3, 1), so p is (0, 1/4, 3/4).
    assert equations.compute_entropy(create_vector(*values)) == approx(expected, abs=1e-6)
    assert bind(equations.compute_entropy)(create_vector(*values)) == approx(expected, abs=1e-6)


def test_equation_3_normalised_value():
    assert equations.normalize_value(2, minimum=1, maximum=5) == approx(0.25)
    assert equations.normalize_value(2, minimum=2, maximum=2) == 0


def test_equation_4_action_probability():
    assert equations.compute_action_probability(0.5, total=2, actions=3) == 0.25
    assert equations.compute_action_probability(0, total=0, actions=5) == 0.2


def test_equation_5_decrease_count():
    assert [equations.update_decrease_count(3, 2.0, after) for after in (1.9, 2.0, 2.1)] == [
        4,
        3,
        3,
    ]


def test_equation_6_decrease_rate():
    assert equations.compute_decrease_rate(0, 0) == 1
    assert equations.compute_decrease_rate(decreases=1, enactments=7) == 0.25


def test_equation_7_selection():
    rates = np.array([0.5, 0, 1, 0.5])  # Probabilities of 1/4, 0, 1/2 and 1/4.
    samples = [0, 0.24, 0.25, 0.74, 0.75, 0.999]
    assert [equations.select_behaviour(rates, sample) for sample in samples] == [0, 0, 2, 2, 3, 3]


def test_equation_8_z_score():
    moments, shift, scale = RunningMoments.create(1), create_vector(0), create_vector(0)
    for value in 2, 4, 4, 4, 5, 5, 7, 9:  # A mean of 5 and a deviation of 2.
        moments.add(create_vector(value))
    moments.write_to(Normalizer(shift, scale, np.inf))
    assert equations.compute_z_score(8, shift[0], scale[0]) == approx(1.5)


def test_equation_9_cosine_similarity():
    shift, scale = create_vector(1, 0), create_vector(1, 0.1)
    # The z-scores are (3, 4) and (4, 3).
    assert equations.compute_cosine_similarity(
        create_vector(4, 40), create_vector(5, 30), shift, scale
    ) == approx(0.96)
    assert equations.compute_cosine_similarity(shift, create_vector(5, 30), shift, scale) == 0


def test_action_repeats_follow_zipf():
    sample_zipf = bind(Generator.zipf, Generator.from_labels(0))
    frequencies = np.bincount(np.minimum([sample_zipf() for _ in range(40_000)], 4))[1:4] / 40_000
    assert frequencies == approx([0.608, 0.152, 0.0675], abs=0.008)
