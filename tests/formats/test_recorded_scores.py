"""The same seeds give the scores and actions that release 0.1.0 recorded, bit for bit."""

import pytest
import scenarios
from release import EXPECTED

import watchlearn


@pytest.mark.parametrize("name", scenarios.JOBS)
def test_a_job_repeats_the_recorded_runs(name):
    result = watchlearn.run(scenarios.JOBS[name], workers=1)
    expected = {agent: runs for agent, runs in EXPECTED["jobs"][name].items() if agent != "trust"}
    assert scenarios.get_runs(result) == expected


def test_an_offline_job_repeats_the_recorded_runs():
    scenarios.record_demonstrations("log.npz")
    result = watchlearn.run(scenarios.get_offline_spec("log.npz"), workers=1)
    assert scenarios.get_runs(result) == EXPECTED["jobs"]["offline"]


@pytest.mark.parametrize("algorithm", scenarios.REPEATABLE)
def test_step_control_repeats_the_recorded_actions(client, algorithm):
    scenarios.record_demonstrations("log.npz")
    dataset = client.datasets.upload("log.npz", f"log for {algorithm}")
    outcomes = scenarios.run_step_control(client, algorithm, dataset.id)
    assert outcomes == EXPECTED["step_control"][algorithm]
