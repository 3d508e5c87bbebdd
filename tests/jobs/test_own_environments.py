"""Users' own environments: every space, images, factories, and wrappers."""

import functools
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces as gym
from gymnasium import wrappers

import watchlearn
from custom_envs import Counter, Match, Recall
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.onnx_export import export_onnx

NESTED = gym.Dict(
    b=gym.Tuple([gym.Discrete(50, start=-3), gym.MultiBinary([2, 3])]),
    a=gym.Box(-1e6, 1e6, (2, 2), np.float64),
    c=gym.Dict(mission=gym.Text(9, min_length=5), level=gym.Box(0, 9, (), np.int16)),
)
CAMERA = gym.Dict(eye=gym.Box(0, 255, (2, 20, 24), np.uint8), door=gym.Discrete(2))
CASES = {
    "nested": (NESTED, gym.Discrete(3, start=5), {}),
    "multi": (
        gym.MultiDiscrete([[3, 9], [7, 4]], start=[[1, 0], [0, -2]]),
        gym.MultiDiscrete([2, 3], start=[-1, 4]),
        {},
    ),
    "bins": (gym.Box(1e-9, 2e-9 + 1e-6, (3,), np.float64), gym.Box(-2, 1, (2,)), {"bins": [2, 3]}),
    "binary": (gym.MultiBinary(12), gym.MultiBinary(2), {}),
}
QUICK = {"epsilon_decay": 300, "learning_rate": 0.003}


def train(factory, steps=600, options=None, **spec):
    spec = {
        "env": {"id": "", "options": options or {}},
        "steps": steps,
        "eval": {"every": steps},
    } | spec
    return watchlearn.run({"agents": {"dqn": QUICK}} | spec, env=factory, workers=1)


def load_saved_agent(result, name="dqn"):
    return SavedAgent.parse(Path(result.saved(name, 0)).read_bytes())


def get_final_scores(result):
    return {name: agent.runs[0].scores[-1] for name, agent in result.agents.items()}


def record_answers(env, **options):
    return watchlearn.record(env, lambda _: env.answers[env.cue], 60, **options)


@pytest.mark.parametrize("case", CASES)
def test_every_agent_learns_in_every_space_from_a_recording(case):
    *spaces, options = CASES[case]
    factory = functools.partial(Recall, *spaces)
    agents = dict.fromkeys(["dqn", "bc", "sldrl", "trust"], QUICK)
    result = train(
        factory, 900, options, agents=agents, teachers=[record_answers(factory(), **options)]
    )
    assert get_final_scores(result) == dict.fromkeys(agents, 1)
    assert sum(result.agents["sldrl"].runs[0].activity["enact"]) > 0


@pytest.mark.parametrize("case", CASES)
def test_step_control_learns_in_every_space(case, client):
    *spaces, options = CASES[case]
    envs = gymnasium.vector.SyncVectorEnv([lambda: Recall(*spaces)] * 4, autoreset_mode="SameStep")
    agent = client.agents.create(f"in {case}", *spaces, algorithm="dqn", **QUICK, **options)
    assert np.mean(agent.drive(envs, 150, seed=0)[-100:]) > 0.85
    env = Recall(*spaces)
    with agent.connect(learn=False) as control:
        assert [env.step(control.reset(env.reset(seed=i)[0]))[1] for i in range(6)] == [1] * 6
    assert agent.history()[-1].steps == 600


def test_images_are_learned_kept_as_bytes_and_exported(client):
    factory = functools.partial(Recall, CAMERA, gym.MultiDiscrete([2, 2]))
    result = train(factory, 500, keep="full", agents={"dqn": QUICK | {"learning_rate": 0.001}})
    agent, env = load_saved_agent(result), factory()
    assert get_final_scores(result) == {"dqn": 1}
    assert result.spec.agents["dqn"].conv
    assert agent.arrays["learner.replay.observations#0"].dtype == np.uint8
    rows = agent.description.spaces.observation.encode(env.cues, (2,))
    actions, values = onnxruntime.InferenceSession(export_onnx(agent)).run(
        None, {"observation": rows}
    )
    assert actions.tolist() == np.array(env.answers).tolist()
    network = agent.load_policy().network
    network.predict(rows[1])
    np.testing.assert_allclose(values[1], network.outputs[0], atol=1e-5)
    with client.agents.upload(result.saved("dqn", 0)).connect(learn=False) as control:
        assert control.reset(env.cues[1]).tolist() == env.answers[1].tolist()


def test_a_replay_that_cannot_fit_is_refused():
    factory = functools.partial(Recall, gym.Box(0, 255, (84, 84, 4), np.uint8), gym.Discrete(2))
    with pytest.raises(watchlearn.InvalidInput, match=r"agents\.dqn: this agent needs 52\.\d GiB"):
        train(factory, agents={"dqn": {"replay_size": 10**6}})


def test_a_time_limit_bootstraps_from_the_true_last_observation():
    result = train(
        lambda: wrappers.TimeLimit(Counter(), 3),
        6,
        keep="full",
        agents={"dqn": {"n_step": 1, "gamma": 0.5}},
    )
    replay = {
        n.split(".", 2)[2][:-2]: a.ravel().tolist()
        for n, a in load_saved_agent(result).arrays.items()
        if "#" in n
    }
    assert replay["observations"] == [0, 1, 2, 0, 1, 2]
    assert replay["next_observations"] == [1, 2, 3, 1, 2, 3]
    assert replay["transitions.discount"] == [0.5] * 6


def test_an_environment_that_never_ends_is_truncated_at_the_caps():
    result = train(
        Counter,
        100_001,
        keep="full",
        eval={"every": 10**6, "episodes": 1},
        agents={"dqn": {"hidden": [], "train_every": 10**6}},
    )
    assert get_final_scores(result) == {"dqn": 250_000}
    assert load_saved_agent(result).arrays["counters.episodes"] == 1


def test_with_negative_rewards_no_agent_prefers_watching():
    factory, agents = (
        lambda: wrappers.TimeLimit(Counter(-1.0), 20),
        dict.fromkeys(["sldrl", "trust"], QUICK),
    )
    demos = watchlearn.record(factory(), lambda observation: int(observation[0]) % 2, 100)
    result = train(
        factory, 4000, teachers=[demos], agents=agents, eval={"every": 2000, "episodes": 1}
    )
    assert result.agents["sldrl"].runs[0].activity["imitate"][1] < 40
    assert result.agents["trust"].runs[0].activity["watched"][1] == 0


def test_scores_and_saved_agents_are_independent_of_normalization_wrappers():
    def factory():
        shifted = wrappers.TransformObservation(Match(), lambda value: 1000 + value, None)
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(shifted))

    with pytest.raises(watchlearn.InvalidInput, match="scale_observations: must be true"):
        train(factory, agents={"dqn": QUICK | {"scale_observations": False}})
    result = train(factory)
    evaluation = watchlearn.run(
        {"kind": "evaluate", "agent": result.saved("dqn", 0)}, env=factory, workers=1
    )
    assert get_final_scores(result)["dqn"] == pytest.approx(1) == evaluation.score.value
    with pytest.raises(watchlearn.InvalidInput, match="pass the factory again"):
        watchlearn.run({"kind": "evaluate", "agent": result.saved("dqn", 0)})


def test_the_best_checkpoint_is_kept():
    agents = {"dqn": {"learning_rate": 0.01}}
    result = watchlearn.run({"env": "foraging", "steps": 3000, "seeds": 6, "agents": agents})
    runs = result.agents["dqn"].runs
    assert any(min(run.scores) < run.scores[-1] for run in runs)
    for run in runs:
        evaluation = watchlearn.run({"kind": "evaluate", "agent": result.saved("dqn", run.seed)})
        assert (
            evaluation.score.value == min(run.scores) == run.scores[run.steps.index(run.kept_step)]
        )


def test_a_script_with_no_guard_uses_every_core_and_finds_plugins(tmp_path):
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1")
    (tmp_path / "plug-1.dist-info/entry_points.txt").write_text(
        "[watchlearn.environments]\nmine = custom_envs"
    )
    (tmp_path / "script.py").write_text("""
import os, pathlib, time, gymnasium, watchlearn

class Traced(gymnasium.Wrapper):
    def reset(self, **options):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        while len(list(pathlib.Path().glob("*.pid"))) < 2:
            time.sleep(0.05)
        return super().reset(**options)

spec = {"steps": 50, "seeds": 2, "agents": ["dqn"], "eval": {"every": 50}}
watchlearn.run(spec, env=lambda: Traced(gymnasium.make("CartPole-v1")), workers=2)
print(watchlearn.run(spec | {"env": "Match-v0"}, workers=2).spec.env.id)
""")
    process = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=200
    )
    assert process.stdout == "Match-v0\n", process.stderr
    assert len(list(tmp_path.glob("*.pid"))) == 2
