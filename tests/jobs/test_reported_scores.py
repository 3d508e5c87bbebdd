"""A reported score is the task's own return, and the saved agent repeats it wherever it runs."""

from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces as gym
from gymnasium import wrappers

import watchlearn
from custom_envs import Counter, Match
from watchlearn.models.results import CAPPED_LABEL
from watchlearn_server.environments.gym_adapter import GymnasiumTask
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.onnx_export import export_onnx

QUICK = {"epsilon_decay": 300, "learning_rate": 0.003}


def train(factory, steps=600, **spec):
    defaults = {"steps": steps, "eval": {"every": steps}, "agents": {"dqn": QUICK}}
    return watchlearn.run(defaults | spec, env=factory, workers=1)


def evaluate(file, factory=None, **spec):
    return watchlearn.run({"kind": "evaluate", "agent": file} | spec, env=factory, workers=1)


def load_saved_agent(file):
    return SavedAgent.parse(Path(file).read_bytes())


def get_column(result, name):
    table = result.tables()[0]
    return [row[table.header.index(name)] for row in table.rows]


class LongEpisode(Counter):
    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, observation[0] == 12_000, False, {}


class Steer(gymnasium.Env):
    """One step: observe -1 or 1, and earn 1 for that command."""

    observation_space = gym.Box(-1, 1, (1,))

    def __init__(self, bound=1):
        self.action_space = gym.Box(-bound, bound, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = np.float32([self.np_random.choice([-1, 1])])
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation, float(action[0] == self.observation[0]), True, False, {}


def test_small_float64_differences_are_learned_and_saved():
    def factory():
        space = gym.Box(0, 1e7, (1,), np.float64)
        return wrappers.TransformObservation(Match(), lambda cue: 5_400_000 + 0.05 * cue, space)

    result = train(factory)
    assert result.agents["dqn"].runs[0].scores == [1]
    assert evaluate(result.saved("dqn", 0), factory).score.value == 1


@pytest.mark.parametrize("source", ["greedy", "training"])
def test_scores_are_returns_before_reward_wrappers(source):
    def factory():
        env = wrappers.NormalizeReward(wrappers.TimeLimit(Counter(50.0), 10))
        return wrappers.ClipReward(env, -10, 10)

    result = train(factory, None, episodes=4, eval={"every": 2, "source": source})
    assert result.agents["dqn"].runs[0].scores == [500, 500]
    evaluation = evaluate(result.saved("dqn", 0), factory, episodes=1, record=True)
    assert evaluation.episodes[0].rewards == [50] * 10


def test_agent_trained_under_normalization_acts_the_same_without_it_and_as_onnx():
    file = train(None, 3000, env="ScaledCartPole-v0").saved("dqn", 0)
    plain_env = {"id": "CartPole-v1", "options": {"max_episode_steps": 200}}
    wrapped = evaluate(file, episodes=3, record=True)
    assert evaluate(file, env=plain_env, episodes=3, record=True).episodes == wrapped.episodes
    assert wrapped.score.value > 50
    model = onnxruntime.InferenceSession(export_onnx(load_saved_agent(file)))
    for episode in wrapped.episodes:
        (actions,) = model.run(["action"], {"observation": np.float32(episode.observations[:-1])})
        assert actions.tolist() == episode.actions


def test_long_episode_is_scored_and_recorded_whole():
    result = train(LongEpisode, 10, eval={"every": 10, "episodes": 1})
    (run,) = result.agents["dqn"].runs
    assert (run.scores, run.capped_episodes) == ([12_000], 0)
    assert CAPPED_LABEL not in result.tables()[0].header
    (episode,) = evaluate(result.saved("dqn", 0), LongEpisode, episodes=1, record=True).episodes
    assert (episode.score, len(episode.actions), episode.capped) == (12_000, 12_000, False)


def test_capped_episodes_are_in_the_result_and_the_report(monkeypatch, tmp_path):
    monkeypatch.setattr(GymnasiumTask, "max_evaluation_steps", 30)
    result = train(Counter, 10, eval={"every": 10, "episodes": 2})
    (run,) = result.agents["dqn"].runs
    assert (run.scores, run.capped_episodes) == ([30], 2)
    assert get_column(result, CAPPED_LABEL) == ["2"]
    assert CAPPED_LABEL in watchlearn.save_report(result, tmp_path / "report").read_text()
    evaluation = evaluate(result.saved("dqn", 0), Counter, episodes=3)
    assert [episode.capped for episode in evaluation.episodes] == [True] * 3
    assert get_column(evaluation, CAPPED_LABEL) == ["3"]


def test_wrapper_state_in_fortran_order_is_restored_from_the_agent_file():
    class Offset(gymnasium.ObservationWrapper):
        """Its observation is its state, which the first step sets."""

        def __init__(self, env):
            super().__init__(env)
            self.observation_space = gym.Box(0, 9, (2, 3), np.float64)
            self.offsets = np.zeros((2, 3))

        def step(self, action):
            self.offsets = np.asfortranarray([[0.0, 1, 2], [3, 4, 5]])
            return super().step(action)

        def observation(self, observation):
            return self.offsets

    file = train(lambda: Offset(Match()), 10).saved("dqn", 0)
    (episode,) = evaluate(file, lambda: Offset(Match()), episodes=1, record=True).episodes
    assert episode.observations[0] == [0, 1, 2, 3, 4, 5]


def test_evaluate_with_a_factory_uses_the_bins_of_the_agent():
    result = train(Steer, env={"id": "steer", "options": {"bins": 3}})
    assert evaluate(result.saved("dqn", 0), Steer).score.value == 1


def test_offline_clone_keeps_its_commands_in_an_environment_with_wider_bounds():
    rows = [f"{index},{cue},{cue}" for index, cue in enumerate([-1, 1] * 20)]
    Path("log.csv").write_text("\n".join(["episode,obs,action", *rows]))
    teachers = [{"kind": "dataset", "path": "log.csv", "bins": 3}]
    file = watchlearn.run({"steps": 300, "teachers": teachers}).saved("bc", 0)
    assert evaluate(file, lambda: Steer(bound=2)).score.value == 1
    with pytest.raises(watchlearn.InvalidInput, match="its actions are"):
        evaluate(file, lambda: Steer(bound=0.5))


def test_best_checkpoint_is_scored_again_on_new_episodes():
    class Lottery(Match):
        def step(self, action):
            return self.observation, self.np_random.random(), True, False, {}

    spec = {"seeds": 8, "keep_at": "best", "eval": {"every": 1, "episodes": 1}}
    result = train(Lottery, 30, **spec)
    agent = result.agents["dqn"]
    assert np.mean([max(run.scores) for run in agent.runs]) > 0.9
    assert all(run.kept_score not in run.scores for run in agent.runs)
    assert agent.kept_score.value == pytest.approx(np.mean([run.kept_score for run in agent.runs]))
    assert 0.2 < agent.kept_score.value < 0.8
    assert get_column(result, "Saved agent") == [str(agent.kept_score)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
def test_dense_network_on_cuda_fails_without_a_gpu():
    with pytest.raises(watchlearn.JobFailed, match="torch finds no GPU"):
        train(None, 100, env="cartpole", agents={"dqn": {"device": "cuda"}})


@pytest.mark.parametrize(("device", "expected"), [("cpu", "cpu"), ("auto", "cuda")])
def test_loaded_agent_keeps_its_device(device, expected, monkeypatch):
    def factory():
        space = gym.Box(0, 255, (16, 16), np.uint8)
        return wrappers.TransformObservation(Match(), lambda _: space.low, space)

    file = train(factory, 1, agents={"dqn": {"device": device}}).saved("dqn", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert load_saved_agent(file).load_policy().network.backend.model._device.type == expected
