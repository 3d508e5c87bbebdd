"""Small inputs that would take gigabytes are refused quickly, or handled in blocks."""

import tracemalloc

import pytest
from gymnasium.spaces import Discrete

import watchlearn
from helpers import get_store
from watchlearn.models.datasets import Layout
from watchlearn.models.spaces import as_spaces
from watchlearn_server import datasets

SPACES = as_spaces(Discrete(100_000), 2)


def create_csv(row_count, last_state=0):
    rows = [f"0,{index * 31},{index % 2}" for index in range(row_count - 1)]
    return "\n".join(["episode,state,action", *rows, f"0,{last_state},0"]).encode()


def test_a_small_file_is_not_expanded_to_large_one_hot_rows():
    layout = Layout(spaces=SPACES)
    with pytest.raises(watchlearn.LimitExceeded, match="381 MiB; leave out `spaces`"):
        datasets.read(create_csv(1000), layout)
    assert datasets.read(create_csv(10), layout).steps.observations.shape == (10, 100_000)


def test_a_dataset_is_checked_against_large_spaces_in_bounded_memory():
    valid, invalid = (datasets.read(create_csv(1000, state), Layout()) for state in (5, 100_000))
    tracemalloc.start()
    try:
        valid.check_fits(SPACES, "teachers.0")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    with pytest.raises(watchlearn.InvalidInput, match=r"teachers\.0: the dataset does not fit"):
        invalid.check_fits(SPACES, "teachers.0")


def test_an_episode_that_is_too_long_to_record_is_not_run_to_its_end():
    options = {"max_episode_steps": 10**9}
    spec = {"env": {"id": "Counter-v0", "options": {"max_episode_steps": 5}}, "agents": ["dqn"]}
    agent = watchlearn.run(spec | {"steps": 10}, workers=1).saved("dqn", 0)
    evaluation = {"kind": "evaluate", "agent": agent, "record": True, "episodes": 500}
    with pytest.raises(watchlearn.JobFailed, match="episode 0 has over 13,333 steps"):
        watchlearn.run(evaluation | {"env": {"id": "Counter-v0", "options": options}}, workers=1)


def test_a_job_whose_checkpoint_cannot_fit_in_redis_is_refused_at_submission(service):
    connection = get_store(service).connection
    used, limit = connection.get_memory_usage()
    spec = {"env": "cartpole", "steps": 10, "agents": {"dqn": {"hidden": [6000, 6000]}}}
    connection.call("config_set", "maxmemory", 2 * used + 300 * 2**20)
    try:
        with pytest.raises(watchlearn.LimitExceeded, match="MiB that this needs"):
            service.client().submit(spec)
    finally:
        connection.call("config_set", "maxmemory", limit)
