"""An agent with its training environments."""

import logging

from watchlearn.errors import InvalidInput
from watchlearn.models.agents import AgentSpec
from watchlearn.models.spaces import Spaces
from watchlearn.models.teachers import PeerTeacher
from watchlearn_server.agents.base import Agent
from watchlearn_server.agents.env_states import EnvOptions
from watchlearn_server.buffers.trajectory import TrajectoryBuffer
from watchlearn_server.environments.base import EnvBatch, Task
from watchlearn_server.jit import bind
from watchlearn_server.state_tree import NamedArrays, State
from watchlearn_server.training.loop import BatchState, LoopState, run_loop

logger = logging.getLogger(__name__)


def check_env_count(settings: AgentSpec, task: Task | None, field: str) -> None:
    """`settings`, with its teachers resolved, is at `field` of a spec that is being submitted."""
    has_peers = any(isinstance(teacher, PeerTeacher) for teacher in settings.teachers or ())
    conflicts = {
        "in a job with no environment": task is None,
        "with a population, whose members have one environment each": settings.population > 1,
        "with peer teachers, which have one environment each": has_peers,
    }
    for condition, is_present in conflicts.items():
        if is_present and settings.env_count > 1:
            message = f"must be 1 {condition}, not {settings.env_count}"
            raise InvalidInput.at(f"{field}.env_count", message)


class EnvRunner:
    def __init__(
        self,
        agent: Agent,
        batch: EnvBatch,
        spaces: Spaces,
        state: LoopState,
        trajectory_capacity: int,
    ) -> None:
        self.batch, self.state, self.env_count = batch, state, len(batch.envs)
        options = EnvOptions(self.env_count, batch.can_hold)
        self.agent = agent.with_envs(options) if self.env_count > 1 else agent
        self.batch_state = BatchState.create(state, spaces, self.env_count)
        self.trajectory = TrajectoryBuffer.create(trajectory_capacity, spaces)
        self.run_until = bind(
            run_loop, self.agent, batch.envs, state, self.batch_state, self.trajectory
        )

    @property
    def pending_count(self) -> int:
        """The steps that remain of the current round."""
        return int(self.batch_state.cursor.pending_count)

    def can_checkpoint(self) -> bool:
        """To be called between rounds."""
        return self.batch.can_checkpoint(self.env_count > 1 or bool(self.state.in_episode))

    def get_state(self) -> State:
        state = {"agent": self.agent, "loop": self.state}
        if self.env_count == 1:
            return state | {"env": self.batch.envs[0]}
        return state | {"envs": self.batch.envs, "batch": self.batch_state}

    def restore_envs(self, arrays: NamedArrays) -> None:
        """Takes the result of `EnvBatch.capture`, after the arrays of `get_state` are restored."""
        episodes = self.batch_state.episodes
        diverged = [index for index in self.batch.restore(arrays) if episodes[index].in_episode]
        if not diverged:
            return
        logger.warning(
            "Truncated %d of %d episodes on resumption: replaying their seeds and actions did not "
            "reproduce the saved observations, so the environment is not deterministic.",
            len(diverged),
            self.env_count,
        )
        truncate_episode = bind(type(self.agent).truncate_episode, self.agent)
        for index in diverged:
            truncate_episode(index, False)
            episodes[index].in_episode = False
        self.batch_state.cursor.discarded_count += len(diverged)
