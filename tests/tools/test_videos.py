"""Videos of saved agents."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence

import watchlearn
from custom_envs import Counter
from watchlearn_server.analysis import live

SPEC = {"steps": 200, "eval": {"every": 200, "episodes": 1}, "agents": ["dqn"], "video": True}


class Fade(Counter):
    """Its brightness is 25 times its step count."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((600, 800, 3), 25 * self.observation[0] % 256, np.uint8)
        return None


class Blind(Fade):
    def step(self, action):
        raise AssertionError("training should not start")

    def render(self):
        raise RuntimeError("there is no OpenGL")


def test_a_video_shows_the_episode_in_real_time():
    result = watchlearn.run(SPEC, env=lambda: gymnasium.wrappers.TimeLimit(Fade(), 9))
    video = result.agents["dqn"].video
    assert (video.seed, video.steps, video.score) == (0, 9, 9)
    with Image.open(video.save("video.webp")) as image:
        frames = [
            (np.mean(f.convert("L")), f.info["duration"]) for f in ImageSequence.Iterator(image)
        ]
        assert image.size == (400, 300)
    expected = [(25 * step, 40) for step in (0, 2, 4, 6, 8, 9)]
    np.testing.assert_allclose(frames, expected, atol=2)
    assert video.data_url in watchlearn.save_report(result, "report").read_text()
    assert live.build_final_overview(result).videos == {"dqn": video}


def test_a_video_is_the_first_episode_of_an_evaluate_job(client):
    trained = client.submit(SPEC | {"env": "CartPole-v1", "seeds": [4, 5]}).wait()
    spec = {"kind": "evaluate", "agent": trained.saved("dqn", 4), "episodes": 1, "video": True}
    evaluated = client.submit(spec).wait()
    assert evaluated.video == trained.agents["dqn"].video
    assert evaluated.video.score == evaluated.episodes[0].score


def test_an_environment_that_cannot_render_is_refused_before_training():
    for env in "cartpole", "Match-v0":
        with pytest.raises(watchlearn.InvalidInput, match="video: "):
            watchlearn.run(SPEC | {"env": env})
    with pytest.raises(watchlearn.JobFailed, match=r"video: .*there is no OpenGL"):
        watchlearn.run(SPEC, env=Blind)
    assert not list(Path().rglob("*.safetensors"))
