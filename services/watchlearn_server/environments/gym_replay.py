"""Copies of a Gymnasium environment that resume within an episode, by replaying its actions."""

from typing import Any

import gymnasium
import numpy as np

from watchlearn.models.spaces import Spaces
from watchlearn_server.environments import wrappers
from watchlearn_server.environments.base import EnvBatch, Task
from watchlearn_server.environments.gym_host import TERMINATED, TRUNCATED, GymnasiumHost
from watchlearn_server.environments.gym_struct import GymnasiumStruct
from watchlearn_server.state_tree import NamedArrays

_INITIAL, _CURRENT = "initial ", "current "  # Prefixes of stored wrapper states.
_NO_EPISODE = -1


class ReplayableHost(GymnasiumHost):
    """Logs what determines its latest episode: the seed, the wrappers' state and the actions."""

    def __init__(self, env: gymnasium.Env[Any, Any], spaces: Spaces) -> None:
        super().__init__(env, spaces)
        self.is_replayable = True
        self._reset_arguments = 0, _NO_EPISODE
        self._wrapper_state_at_reset: wrappers.WrapperState = {}
        self._action_indices: list[int] = []
        self._action_rows = bytearray()

    def reset(self, seed: int, episode: int) -> None:
        self.is_replayable = wrappers.is_state_numeric(self.env)
        self._wrapper_state_at_reset = wrappers.get_state(self.env)
        self._reset_arguments = seed, episode
        self._action_indices.clear()
        self._action_rows.clear()
        super().reset(seed, episode)

    def step(self, index: int) -> None:
        self._action_indices.append(index)
        super().step(index)

    def step_continuous(self) -> None:
        self._action_rows += self.action.tobytes()
        super().step_continuous()

    def capture(self) -> NamedArrays:
        rows = np.frombuffer(bytes(self._action_rows), self.action.dtype)
        arrays: NamedArrays = {
            "reset": np.array(self._reset_arguments, np.int64),
            "action_indices": np.array(self._action_indices, np.int32),
            "action_rows": rows.reshape(-1, len(self.action)),
        }
        states = {_INITIAL: self._wrapper_state_at_reset, _CURRENT: wrappers.get_state(self.env)}
        for prefix, state in states.items():
            arrays |= {prefix + name: array for name, array in state.items()}
        return arrays | {name: array.copy() for name, array in self._get_outputs().items()}

    def restore(self, arrays: NamedArrays) -> bool:
        """Returns whether the replay reached the saved state."""
        seed, episode = arrays["reset"].tolist()
        is_reproduced = True
        if episode != _NO_EPISODE:
            self._set_wrapper_state(arrays, _INITIAL)
            self.reset(seed, episode)
            is_reproduced = self._replay_actions(arrays) and all(
                np.array_equal(array, arrays[name]) for name, array in self._get_outputs().items()
            )
        self._set_wrapper_state(arrays, _CURRENT)
        return is_reproduced

    def _replay_actions(self, arrays: NamedArrays) -> bool:
        """Returns False at an action that a diverged episode does not allow."""
        for index in arrays["action_indices"].tolist():
            if self._has_ended() or not self.mask[index]:
                return False
            self.step(index)
        for row in arrays["action_rows"]:
            if self._has_ended():
                return False
            self.action[:] = row
            self.step_continuous()
        return True

    def _has_ended(self) -> bool:
        return bool(self.step_result[TERMINATED] or self.step_result[TRUNCATED])

    def _get_outputs(self) -> NamedArrays:
        return {"observation": self.observation, "mask": self.mask, "result": self.step_result}

    def _set_wrapper_state(self, arrays: NamedArrays, prefix: str) -> None:
        names = (name for name in arrays if name.startswith(prefix))
        state = {name.removeprefix(prefix): arrays[name] for name in names}
        wrappers.set_state(self.env, state, frozen=False)


class ReplayableBatch(EnvBatch):
    def __init__(self, task: Task, hosts: list[ReplayableHost]) -> None:
        super().__init__(task, [GymnasiumStruct.create(host) for host in hosts])
        self._hosts = hosts

    def can_checkpoint(self, in_episode: bool) -> bool:
        return all(host.is_replayable for host in self._hosts)

    def capture(self) -> NamedArrays:
        return {
            f"{index} {name}": array
            for index, host in enumerate(self._hosts)
            for name, array in host.capture().items()
        }

    def restore(self, arrays: NamedArrays) -> list[int]:
        by_env: list[NamedArrays] = [{} for _ in self._hosts]
        for key, array in arrays.items():
            index, _, name = key.partition(" ")
            by_env[int(index)][name] = array
        return [index for index, host in enumerate(self._hosts) if not host.restore(by_env[index])]
