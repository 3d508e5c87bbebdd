"""One file with several operators, from the job's spec to its report."""

from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest

import watchlearn
from learning import noisy_tasks, operators
from learning.corrections import swing_pendulum

NAMES = ["Good", "frugal", "hoarder"]
SPEC = {"env": "Inventory-v0", "steps": 6000, "eval": {"every": 6000, "episodes": 100}}


def write_inventory_log(path="log.csv"):
    env, tables = gymnasium.make("Inventory-v0"), []
    for name, policy in zip(NAMES, noisy_tasks.create_inventory_operators(), strict=True):
        for observations, actions, _ in operators.record_episodes(env, policy, 2000, len(name)):
            table = pd.DataFrame(observations, columns=["obs_0", "obs_1", "obs_2"])
            tables.append(table.assign(action=actions, episode=f"run-{len(tables)}", who=name))
    order = np.random.default_rng(0).permutation(len(tables))
    pd.concat([tables[index] for index in order]).to_csv(path, index=False)
    return {"kind": "dataset", "path": path}


@pytest.mark.parametrize("group_by", ["auto", "WHO"])
def test_the_good_operator_is_found_deployed_and_listed(group_by):
    teacher = write_inventory_log() | {"group_by": group_by}
    agents = {"trust": {"max_return_drop": 0.1}}
    result = watchlearn.run(SPEC | {"teachers": [teacher], "agents": agents})
    (run,) = result.agents["trust"].runs
    assert run.scores[-1] > 570  # The operators average 640, 400 and 100.
    assert run.activity["watched"] == [6000]
    assert run.total_steps == 6000
    groups = [group for group in run.findings.groups if group.episodes]
    assert [group.episode_count for group in groups] == [50, 50, 50]
    assert group_by == "auto" or [group.group for group in groups] == NAMES
    assert "Trials" in watchlearn.save_report(result, "report").read_text()
    episodes = pd.read_csv("report/episodes.csv")
    assert {f"run-{i}" for i in range(50)} <= set(episodes.episode[episodes.keep])
    assert not episodes.keep[episodes.episode.str[4:].astype(int) >= 100].any()


def test_operators_who_share_a_group_are_separated_by_episode_length():
    policies = operators.LOG_TASKS["CartPole-v1"].create_operators()
    authors = np.array(operators.write_log("log.npz", "CartPole-v1", policies, seed=10_002))
    spec = {"env": "CartPole-v1", "steps": 15_000, "eval": {"every": 15_000, "episodes": 10}}
    agents = {"trust": {"max_return_drop": 0.1}}
    result = watchlearn.run(spec | {"teachers": [Path("log.npz")], "agents": agents})
    (run,) = result.agents["trust"].runs
    assert run.scores[-1] > 475
    watchlearn.save_report(result, "report")
    episodes = pd.read_csv("report/episodes.csv")
    assert sorted(episodes.episode) == list(range(len(authors)))
    assert np.mean(authors[episodes.episode[episodes.keep]] == 0) > 0.8


def test_with_no_grouping_there_is_one_clone():
    teacher = write_inventory_log() | {"group_by": "none"}
    (run,) = watchlearn.run(SPEC | {"steps": 80, "teachers": [teacher]}).agents["trust"].runs
    assert [(each.group, each.episode_count) for each in run.findings.groups] == [
        ("whole log", 150)
    ]


@pytest.mark.parametrize(
    ("column", "message"), [("whom", "did you mean who"), ("episode", "150 different values")]
)
def test_an_unusable_group_column_is_refused(column, message):
    with pytest.raises(watchlearn.InvalidInput, match=message):
        watchlearn.run(SPEC | {"teachers": [write_inventory_log() | {"group_by": column}]})


def test_a_stored_dataset_is_grouped_only_by_a_column_that_it_has(client):
    env, teacher = gymnasium.make("Inventory-v0"), write_inventory_log() | {"group_by": "who"}
    spaces, stored = (env.observation_space, env.action_space), client.datasets.upload("log.csv")
    with pytest.raises(watchlearn.InvalidInput, match="stored without the column 'who'"):
        client.agents.create(
            "refused", *spaces, teachers=[{"kind": "dataset", "id": stored.id, "group_by": "who"}]
        )
    agent = client.agents.create("grouped", *spaces, teachers=[teacher])
    with agent.connect() as control:
        control.reset(env.reset(seed=0)[0])
    assert [group.group for group in agent.refresh().findings.groups] == [*NAMES, "whole log"]


def test_walks_that_bump_into_walls_still_teach_the_route():
    options = {"map": ["S....", "####.", "1....", ".....", "....."]}
    env = gymnasium.make("watchlearn/Foraging-v0", **options)
    moves = iter(([2] * 7 + [4] * 2 + [6] * 4) * 3)  # Three steps too many to the east.
    recording = watchlearn.record(env, lambda _: next(moves), 3)
    spec = {"env": {"id": "foraging", "options": options}, "steps": 5, "teachers": [recording]}
    assert watchlearn.run(spec).agents["trust"].runs[0].scores[-1] == 10


@pytest.mark.long
def test_continuous_actions_are_grouped_cloned_and_saved():
    env = gymnasium.make("Pendulum-v1")
    policies = [swing_pendulum, lambda state: -swing_pendulum(state)]
    episodes = [e for p in policies for e in operators.record_episodes(env, p, 3000, seed=0)]
    observations, actions, _ = map(np.array, zip(*episodes, strict=True))
    arrays = {"observations": np.vstack(observations), "actions": np.vstack(actions)}
    np.savez("log.npz", **arrays, episode=np.arange(30).repeat(200))
    spec = {"env": "Pendulum-v1", "steps": 5000, "eval": {"every": 5000, "episodes": 20}}
    result = watchlearn.run(spec | {"teachers": [Path("log.npz")]})
    (run,) = result.agents["trust"].runs
    assert run.scores[-1] > -300
    assert run.findings.random_return.value < -700
    policy, upright = watchlearn.load_policy(result.saved("trust", 0)), np.float32([0.99, 0.14, 0])
    assert policy.predict(upright)[0] < -0.3
