"""The step-control stream of a bandit agent: arm selection, own pulls and demonstrations."""

import asyncio

import numpy as np
from pydantic import BaseModel, TypeAdapter

from watchlearn import spec_files
from watchlearn.errors import Conflict, InvalidInput, InvalidStep
from watchlearn.models.bandits import BanditAgentSettings
from watchlearn.models.base import Name, parse
from watchlearn.models.spaces import Discrete
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server.bandits.estimators import Estimator, TrainingConfig, estimate_naive_counts
from watchlearn_server.bandits.simulation import UNOBSERVED, PullHistory
from watchlearn_server.bandits.solvers import Float64Array, Solver, create_solver
from watchlearn_server.control.streams import WriteThroughStream
from watchlearn_server.jit import Generator, bind, derive_seed
from watchlearn_server.store.bandits import BanditStore

MAX_TEACHERS = 100
MAX_TEACHER_NAME_LENGTH = 100


class TeacherState(BaseModel):
    """One teacher's most recent pulls on the current bandit, and its estimated counts."""

    arms: list[int] = []
    rewards: list[int] = []
    counts: list[list[float]] = []


class BanditAgentState(BaseModel):
    """A bandit agent as stored in Redis. The field names are the stored JSON keys."""

    settings: BanditAgentSettings
    own: list[list[float]] = []  # [arm, (successes, failures)] of the agent's own pulls.
    teachers: dict[str, TeacherState] = {}
    choices: int = 0  # The number of arms selected so far, which seeds the next selection.
    stream: str = ""
    sequence: int = 0
    reply: str = ""


class BanditStream(WriteThroughStream):
    def __init__(self, store: BanditStore, stream_id: str, open_request: wire.Open) -> None:
        """Blocks on Redis, and on training the estimator if it is not cached."""
        self._store, self._name = store, parse(TypeAdapter(Name), open_request.play.agent, "agent")
        explicit_settings = spec_files.decode(
            open_request.play.settings.encode() or b"{}", is_json=True
        )
        initial_state = BanditAgentState(
            settings=parse(TypeAdapter(BanditAgentSettings), explicit_settings, "settings")
        )
        settings = BanditAgentState.model_validate_json(
            store.get_state(self._name) or initial_state.model_dump_json()
        ).settings
        if explicit_settings and initial_state.settings.model_dump() != settings.model_dump():
            raise Conflict(
                f"bandit agent {self._name!r} has other settings; omit them, or delete the agent"
            )
        self._action_space = Discrete(n=settings.design.arm_count)
        self._estimator = Estimator(
            settings.estimator, TrainingConfig.from_design(settings.design, ragged=True)
        )
        list(self._estimator.prepare())
        solver = create_solver(settings.solver, self._action_space.n)
        self._rng = Generator.from_labels()
        self._select_arm = bind(_select_arm, solver, self._rng)
        self._select_arm(*np.zeros((2, self._action_space.n, 2)))  # Compiles off the event loop.
        stored = store.open(
            self._name, stream_id, initial_state.model_dump_json(), open_request.resume_after > 0
        )
        self._state = state = BanditAgentState.model_validate_json(stored)
        is_resumed = state.stream == stream_id
        super().__init__(
            stream_id,
            state.sequence if is_resumed else open_request.resume_after,
            state.reply * is_resumed,
        )

    def _to_count_array(self, counts: list[list[float]]) -> Float64Array:
        return np.array(counts, float) if counts else np.zeros((self._action_space.n, 2))

    def apply(self, request: wire.Request, kind: str | None) -> wire.Reply:
        if kind == "close":
            self.closed = True
            return wire.Reply()
        if kind != "bandit":
            raise InvalidInput("a bandit stream accepts only BanditMove and Close")
        move, state = request.bandit, self._state
        pulls = self._parse_pulls(move)
        if move.new_bandit:
            state.own, state.teachers = [], {}
        if move.arms and move.teacher:
            self._observe_teacher(state.teachers.setdefault(move.teacher, TeacherState()), pulls)
        else:
            state.own = (
                self._to_count_array(state.own) + pulls.count_outcomes(self._action_space.n)[0]
            ).tolist()
        estimates = {
            name: self._to_count_array(teacher.counts) for name, teacher in state.teachers.items()
        }
        own_counts = self._to_count_array(state.own)
        social_counts = state.settings.social_weight * sum(
            estimates.values(), self._to_count_array([])
        )
        alpha, beta = (1 + own_counts + social_counts).T
        experience = {name: counts.sum() for name, counts in estimates.items()}
        reply = wire.Reply(beliefs=wire.Beliefs(alpha=alpha, beta=beta, experience=experience))
        if move.choose:
            self._rng.state[0] = derive_seed(state.settings.seed, state.choices)
            state.choices += 1
            reply.actions.append(self._select_arm(own_counts, social_counts))
        return reply

    def _parse_pulls(self, move: wire.BanditMove) -> PullHistory:
        rewards = move.rewards[:] or [UNOBSERVED] * len(move.arms) * bool(move.teacher)
        if len(rewards) != len(move.arms):
            raise InvalidStep.at(
                "rewards", f"expected {len(move.arms)}, to match arms, but got {len(rewards)}"
            )
        for i, (arm, reward) in enumerate(zip(move.arms, rewards, strict=True)):
            if not 0 <= arm < self._action_space.n:
                raise InvalidStep.at(f"arms[{i}]", self._action_space.describe_non_member(arm))
            if reward not in (0, 1) and not (move.teacher and reward == UNOBSERVED):
                raise InvalidStep.at(f"rewards[{i}]", f"should be 0 or 1, not {reward}")
        if (
            len(move.teacher) > MAX_TEACHER_NAME_LENGTH
            or len({*self._state.teachers, move.teacher}) > MAX_TEACHERS + 1
        ):
            raise InvalidStep.at(
                "teacher",
                f"the limits are {MAX_TEACHERS} teachers per bandit, "
                f"and {MAX_TEACHER_NAME_LENGTH} characters per name",
            )
        return PullHistory(np.array([move.arms[:]], np.int64), np.array([rewards], np.int64))

    def _observe_teacher(self, teacher: TeacherState, pulls: PullHistory) -> None:
        """A trained estimator infers the teacher's total counts from the last game's pulls."""
        window_length = self._state.settings.design.pulls
        teacher.arms = (teacher.arms + pulls.arms[0].tolist())[-window_length:]
        teacher.rewards = (teacher.rewards + pulls.rewards[0].tolist())[-window_length:]
        if self._estimator.name == "naive":
            counts = (
                self._to_count_array(teacher.counts)
                + estimate_naive_counts(pulls, self._action_space.n)[0]
            )
        else:
            counts = self._estimator.estimate(
                PullHistory(np.array([teacher.arms]), np.array([teacher.rewards]))
            )[0]
        teacher.counts = counts.tolist()

    async def write(self, reply: str) -> None:
        state = self._state
        state.stream, state.sequence, state.reply = self.id, self.sequence, reply
        await asyncio.to_thread(self._store.save, self._name, self.id, state.model_dump_json())


def _select_arm(
    solver: Solver, rng: Generator, own_counts: Float64Array, social_counts: Float64Array
) -> int:
    return solver.select_arm(own_counts, social_counts, rng)
