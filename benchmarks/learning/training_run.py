"""One agent that trains to any step and is evaluated there.

The learning benchmark uses the training internals only in this module.
"""

import zlib

import watchlearn
from watchlearn_server import jobs
from watchlearn_server.agents.base import get_findings, get_trust
from watchlearn_server.environments import create_task
from watchlearn_server.jobs.local import FileResourceLoader
from watchlearn_server.training.loop import UNLIMITED
from watchlearn_server.training.session import JobContext, TrainingSession


class TrainingRun:
    def __init__(self, spec, settings, seed):
        spec = watchlearn.load_spec(spec | {"agents": {"a": settings}})
        spec, inputs = jobs.resolve(spec, FileResourceLoader())
        self._task, self._seed = create_task(spec.env), seed
        self._trainer = TrainingSession(JobContext(spec, self._task, inputs), "a", seed).trainer
        self.max_evaluation_episodes = self._task.evaluation_episodes
        self.spaces = self._task.spaces

    def train_until(self, step):
        self._trainer.runner.run_until(step, UNLIMITED)

    def run_episode(self):
        """Trains for one more episode, and returns its return."""
        state = self._trainer.runner.state
        self._trainer.runner.run_until(UNLIMITED, int(state.episode_count) + 1)
        return float(state.episode_return)

    @property
    def step_count(self):
        return int(self._trainer.runner.state.step_count)

    def get_policy_checksum(self):
        (weights, _), *_ = self._trainer.runner.agent.get_policy().network.get_weights()
        return zlib.crc32(weights.tobytes())

    def get_findings(self):
        return get_findings(self._trainer.runner.agent, with_episodes=True)

    def evaluate_episodes(self, step, episode_count):
        """Yield the score of each greedy episode, lazily."""
        evaluator = self._trainer.get_evaluator(self._trainer.runner.agent.get_policy())
        for episode in evaluator.run_episodes(step, range(episode_count), {}):
            yield episode.score

    def get_teacher_trust(self):
        return get_trust(self._trainer.runner.agent)

    def get_optimal_score(self):
        return self._task.get_optimal_score(self._seed)

    def meets_target(self, score, target):
        return self._task.is_at_least_as_good(score, target)
