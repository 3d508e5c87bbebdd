"""A video of one greedy episode, as an animated WebP image."""

import base64
import copy
import io
import math
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

from watchlearn.errors import InvalidInput, JobFailed
from watchlearn.models.spaces import Spaces
from watchlearn.models.videos import Video
from watchlearn_server.environments.base import Task
from watchlearn_server.environments.gym_adapter import GymnasiumTask
from watchlearn_server.environments.gym_host import GymnasiumHost
from watchlearn_server.environments.gym_struct import GymnasiumStruct
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.training.evaluation import Evaluator

MAX_SECONDS = 20
MAX_FRAMES_PER_SECOND = 25
DEFAULT_STEPS_PER_SECOND = 30
MAX_SIDE_PIXELS = 400


def check_can_render(task: Task | None) -> None:
    """At submission. A task that only a worker has is checked when its shard starts."""
    if task is None or task.compiled:
        message = "needs a Gymnasium environment that renders, such as CartPole-v1"
        raise InvalidInput.at("video", message)
    if isinstance(task, GymnasiumTask) and not task.can_render:
        message = f"{task.spec.id} does not list rgb_array in metadata['render_modes']"
        raise InvalidInput.at("video", message)


class _RenderingHost(GymnasiumHost):
    def __init__(self, env: gymnasium.Env[Any, Any], spaces: Spaces) -> None:
        super().__init__(env, spaces)
        self.steps_per_second = env.metadata.get("render_fps") or DEFAULT_STEPS_PER_SECOND
        self.steps_per_frame = math.ceil(self.steps_per_second / MAX_FRAMES_PER_SECOND)
        self.frames: list[Image.Image] = []
        self._step_count = 0

    def _observe(self, observation: Any, info: dict[str, Any]) -> None:
        super()._observe(observation, info)
        if self._step_count % self.steps_per_frame == 0:
            self.add_frame()
        self._step_count += 1

    def add_frame(self) -> None:
        try:
            frame = Image.fromarray(np.asarray(self.env.render()).astype(np.uint8)).convert("RGB")
        except Exception as error:  # An environment can raise anything.
            message = f"video: the environment did not render an image: {error!r}"
            raise JobFailed(message) from error
        frame.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
        self.frames.append(frame.resize(self.frames[0].size) if self.frames else frame)


def _create_host(task: Task) -> _RenderingHost:
    check_can_render(task)
    assert isinstance(task, GymnasiumTask), "a worker has no other kind that is not compiled"
    return _RenderingHost(task.create_rendering_env(), task.spaces)


def render_first_frame(task: Task) -> None:
    """Raises before training starts, for example if the machine has no OpenGL."""
    _create_host(task).reset(0, 0)


def record_video(task: Task, saved: SavedAgent, seed: int) -> Video:
    """The first episode that an `evaluate` job runs with this seed, for at most MAX_SECONDS."""
    task = copy.copy(task.with_spaces(saved.description.spaces))
    host = _create_host(task)
    max_steps = math.ceil(MAX_SECONDS * host.steps_per_second)
    task.max_evaluation_steps = min(task.max_evaluation_steps, max_steps)
    evaluator = Evaluator(task, saved.load_policy(), seed, env=GymnasiumStruct.create(host))
    (episode,) = evaluator.run_episodes("evaluate", range(1), saved.wrapper_state)
    if episode.length % host.steps_per_frame:
        host.add_frame()
    first, *others = host.frames
    file, milliseconds = io.BytesIO(), round(1000 * host.steps_per_frame / host.steps_per_second)
    first.save(file, "WEBP", save_all=True, append_images=others, duration=milliseconds, quality=60)
    webp = base64.b64encode(file.getvalue()).decode()
    return Video(seed=seed, steps=episode.length, score=episode.score, webp=webp)
