"""A variant of a built-in agent: DQN that learns from clipped rewards."""

from typing import NamedTuple

from watchlearn_server.extend import Dqn, add_agent
from watchlearn_server.jit import jit_struct


@jit_struct
class ClippedDqn(NamedTuple):
    dqn: Dqn
    limit: float

    def observe_first(self, env_index, observation, mask):
        self.dqn.observe_first(env_index, observation, mask)

    def select_action(self, env_index, action):
        return self.dqn.select_action(env_index, action)

    def observe(self, env_index, action, reward, observation, mask, terminated, truncated):
        clipped = min(max(reward, -self.limit), self.limit)
        self.dqn.observe(env_index, action, clipped, observation, mask, terminated, truncated)

    def update(self):
        self.dqn.update()

    def truncate_episode(self, env_index, is_gap):
        self.dqn.truncate_episode(env_index, is_gap)

    # The methods below run as Python.

    def get_policy(self):
        return self.dqn.get_policy()

    def get_counters(self):
        return self.dqn.get_counters()

    def with_envs(self, options):
        return self._replace(dqn=self.dqn.with_envs(options))

    def is_finite(self):
        return self.dqn.is_finite()


def create_clipped_dqn(settings, context):
    return ClippedDqn(Dqn.create(settings, context), float(settings.options.get("limit", 1)))


add_agent("lab/clipped", create_clipped_dqn)
