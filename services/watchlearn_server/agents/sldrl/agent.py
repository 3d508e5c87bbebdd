"""SLDRL (Erbas and Gulen 2026): DQN with two more actions. Line numbers are Algorithm 1's."""

from typing import NamedTuple

import numpy as np

from watchlearn.models.agents import SldrlSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.base import AgentContext, Counters, LearnerSplit
from watchlearn_server.agents.dqn import Dqn
from watchlearn_server.agents.env_states import Decision, EnvOptions, Reason
from watchlearn_server.agents.policy import Policy
from watchlearn_server.agents.sldrl import equations
from watchlearn_server.agents.sldrl.memory import SocialMemory
from watchlearn_server.buffers.demonstrations import DemonstrationBuffer
from watchlearn_server.buffers.replay import NO_OUTPUT
from watchlearn_server.buffers.trajectory import TrajectoryBuffer
from watchlearn_server.jit import (
    Array,
    BoolArray,
    IntArray,
    Record,
    RecordArray,
    copy_into,
    jit_struct,
    stored_as,
)
from watchlearn_server.state_tree import Scope, Scoped, State


class SldrlConfig(Record):
    imitate_action: int  # The two outputs after the environment's actions.
    enact_action: int
    watch_steps: int  # Zero: one for each action watched.
    reinforce: bool
    learn_imitate: bool
    learn_enact: bool


class SocialCounters(Record):
    imitate_count: int = stored_as("imitate")
    enact_count: int = stored_as("enact")
    copied_steps: int = stored_as("copied")
    behaviour_count: int = stored_as("behaviours")


class SocialState(Record):
    """The imitation or enactment that is in progress in one environment."""

    remaining_watch_steps: int = stored_as("watching")
    teacher: int = stored_as("teacher")
    slot: int = stored_as("slot")  # Of the enacted behaviour, unless the slot's serial has changed.
    serial: int = stored_as("serial")
    enacted_steps: int = stored_as("enacted_steps")
    length: int = stored_as("length")  # Zero when nothing is being enacted.
    current_entropy: float = stored_as("current_entropy")  # Of the current state, before the step.
    entropy_before: float = stored_as("entropy_before")  # Summed over the states visited.
    entropy_after: float = stored_as("entropy_after")


@jit_struct
class Sldrl(NamedTuple):
    dqn: Dqn
    config: SldrlConfig
    counters: SocialCounters
    memory: SocialMemory
    demonstrations: DemonstrationBuffer
    watch_log: TrajectoryBuffer  # All that it watched, for a `bc` agent with `demos_from`.
    segment_rows: IntArray
    social_states: RecordArray[SocialState]
    enacted_actions: IntArray  # [environment, step]: a copy, as the behaviour may be evicted.

    @staticmethod
    def create(settings: SldrlSettings, context: AgentContext) -> Sldrl:
        config = SldrlConfig(
            imitate_action=context.spaces.action.n,
            enact_action=context.spaces.action.n + 1,
            watch_steps=settings.watch_steps or 0,
            reinforce=settings.reinforce,
            learn_imitate=settings.learn_imitate,
            learn_enact=settings.learn_enact,
        )
        agent = Sldrl(
            Dqn.create(settings, context, extra_actions=2),
            config,
            SocialCounters(),
            SocialMemory.create(settings, context),
            context.demonstrations,
            TrajectoryBuffer.create(context.watch_log_capacity, context.spaces),
            segment_rows=np.zeros(settings.sequence_length, np.int64),
            social_states=SocialState.create_array(1),
            enacted_actions=np.zeros((1, settings.sequence_length), np.int64),
        )
        if settings.preload and context.demonstrations.count_nonempty_buffers():
            with np.errstate(over="ignore"):  # The generator's arithmetic wraps around.
                for _ in range(settings.memory_size):
                    agent.store_behaviour(0)
        return agent

    def get_state(self) -> State:
        return {
            "base": self.dqn,
            "social_counters": self.counters,
            "memory": self.memory,
            "watch_log": Scoped(Scope.RUN, self.watch_log),
            "social": Scoped(Scope.ENV, self.social_states),
            "enacted_actions": Scoped(Scope.ENV, self.enacted_actions),
        }

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        self.dqn.observe_first(env_index, observation, mask)
        social = self.social_states[env_index]
        social.remaining_watch_steps = social.length = 0

    def prepare_actions(self) -> None:
        self.dqn.prepare_actions()

    def select_action(self, env_index: int, action: Array) -> Decision:
        config, social = self.config, self.social_states[env_index]
        if social.remaining_watch_steps == 0 and social.length == 0:
            action[0] = self.select_epsilon_greedy(env_index, True)
            if action[0] == config.imitate_action:
                self.imitate(env_index)
                if social.remaining_watch_steps == 0:  # It cannot hold, so watching took no steps.
                    action[0] = self.select_epsilon_greedy(env_index, False)
            if action[0] == config.enact_action:
                self.enact(env_index)
            elif action[0] != config.imitate_action:
                return self.dqn.env_states.decisions[env_index]
        if social.remaining_watch_steps > 0:
            return self.hold(env_index, action)
        # Line 16: the behaviour's next action.
        social.current_entropy = self.compute_entropy(env_index)
        action[0] = self.enacted_actions[env_index, social.enacted_steps]
        return self.dqn.set_decision(env_index, Reason.COPIED, social.teacher)

    def select_epsilon_greedy(self, env_index: int, can_imitate: bool) -> int:
        """Line 5: over the environment's actions, imitate and enact."""
        dqn = self.dqn
        if dqn.consume_repeat(env_index):
            return dqn.repeats[env_index].action
        is_exploring = dqn.rng.uniform() < dqn.get_epsilon(dqn.counters.step_count)
        self.set_social_mask(env_index, can_imitate and (is_exploring or self.config.learn_imitate))
        return dqn.explore(env_index) if is_exploring else dqn.exploit(env_index)

    def set_social_mask(self, env_index: int, can_imitate: bool) -> None:
        states, config = self.dqn.env_states, self.config
        mask = states.masks[env_index]
        mask[config.imitate_action] = (
            can_imitate and self.demonstrations.count_nonempty_buffers() > 0
        )
        mask[config.enact_action] = self.memory.has_match(states.observations[env_index], mask)

    def imitate(self, env_index: int) -> None:
        self.counters.imitate_count += 1
        length = self.store_behaviour(env_index)
        if self.dqn.env_states.can_hold:
            self.social_states[env_index].remaining_watch_steps = self.config.watch_steps or length

    def store_behaviour(self, env_index: int) -> int:
        """Lines 7 and 8: stores a segment of one teacher's actions. Returns its length."""
        demonstrations, rng = self.demonstrations, self.dqn.rng
        teacher = self.social_states[env_index].teacher = demonstrations.sample_teacher(rng)
        length = demonstrations.sample_segment(teacher, rng, self.segment_rows)
        rows = self.segment_rows[len(self.segment_rows) - length :]
        self.counters.behaviour_count += 1
        serial = self.counters.behaviour_count
        self.memory.add(demonstrations, teacher, rows, serial)
        for row in rows:
            self.watch_log.append(
                demonstrations.observations[row], demonstrations.actions[row], serial
            )
        return length

    def hold(self, env_index: int, action: Array) -> Decision:
        """Line 10: a step spent watching."""
        social = self.social_states[env_index]
        social.remaining_watch_steps -= 1
        if self.config.learn_imitate:
            action[0] = self.config.imitate_action
            self.dqn.add_step(env_index, action, NO_OUTPUT, 0.0, False)
            self.set_social_mask(env_index, True)
        self.dqn.finish_step(env_index, False)
        return self.dqn.set_decision(env_index, Reason.WATCHING, social.teacher)

    def enact(self, env_index: int) -> None:
        """Line 14: selects a behaviour that matches the current state."""
        self.counters.enact_count += 1
        states, social = self.dqn.env_states, self.social_states[env_index]
        observation, mask = states.observations[env_index], states.masks[env_index]
        slot = self.memory.sample_slot(observation, mask, self.dqn.rng)
        behaviour = self.memory.slots[slot]
        copy_into(self.memory.actions[slot], self.enacted_actions[env_index])
        social.slot, social.serial, social.teacher = slot, behaviour.serial, behaviour.teacher
        social.enacted_steps, social.length = 0, behaviour.length
        social.entropy_before = social.entropy_after = 0.0

    def observe(
        self,
        env_index: int,
        action: Array,
        reward: float,
        observation: Array,
        mask: BoolArray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Lines 17 to 20, and 26 to 29."""
        dqn, config, social = self.dqn, self.config, self.social_states[env_index]
        enacted_actions, is_episode_end = self.enacted_actions[env_index], terminated or truncated
        is_copied = social.length > 0 and action[0] == enacted_actions[social.enacted_steps]
        if is_copied:
            self.counters.copied_steps += 1
            social.entropy_before += social.current_entropy
            social.entropy_after += self.compute_entropy(env_index)
        trains_enact = is_copied and social.enacted_steps == 0 and config.learn_enact
        extra_output = config.enact_action if trains_enact else NO_OUTPUT
        dqn.add_step(env_index, action, extra_output, reward, terminated)
        has_changed = dqn.set_observation(env_index, observation, mask)
        self.set_social_mask(env_index, config.learn_imitate)
        dqn.finish_step(env_index, is_episode_end)
        if is_copied:
            social.enacted_steps += 1
            continues = has_changed and social.enacted_steps < social.length and not is_episode_end
            if continues and mask[enacted_actions[social.enacted_steps]]:
                return
        self.finish_enactment(env_index)

    def compute_entropy(self, env_index: int) -> float:
        online = self.dqn.learner.online
        online.predict(self.dqn.env_states.observations[env_index])
        return equations.compute_entropy(online.outputs[0])

    def finish_enactment(self, env_index: int) -> None:
        """Lines 22 and 23: an enactment that lowered the entropy makes its behaviour likelier."""
        social = self.social_states[env_index]
        behaviour = self.memory.slots[social.slot]
        was_enacted = social.length > 0 and social.enacted_steps > 0
        if was_enacted and behaviour.serial == social.serial and self.config.reinforce:
            behaviour.enactment_count += 1
            behaviour.decrease_count = equations.update_decrease_count(
                behaviour.decrease_count, social.entropy_before, social.entropy_after
            )
        social.length = 0

    def update(self) -> None:
        """Lines 11, 19 and 28."""
        self.dqn.update()

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        self.finish_enactment(env_index)
        self.dqn.truncate_episode(env_index, is_gap)

    def get_policy(self) -> Policy:
        return self.dqn.get_policy()

    def get_counters(self) -> Counters:
        activity = {
            "imitate": self.counters.imitate_count,
            "enact": self.counters.enact_count,
            "copied": self.counters.copied_steps,
        }
        return self.dqn.get_counters()._replace(activity=activity)

    def with_envs(self, options: EnvOptions) -> Sldrl:
        return self._replace(
            dqn=self.dqn.with_envs(options),
            social_states=SocialState.create_array(options.env_count),
            enacted_actions=np.zeros((options.env_count, len(self.segment_rows)), np.int64),
        )

    def is_finite(self) -> bool:
        return self.dqn.is_finite()

    def discard_demonstrations(self, teacher: int, position: int) -> None:
        for behaviour in self.memory.slots:
            if behaviour.teacher == teacher:
                behaviour.serial = 0

    def split_learner(self, spaces: Spaces, queue_capacity: int) -> LearnerSplit:
        split = self.dqn.split_learner(spaces, queue_capacity)
        return split._replace(actor=self._replace(dqn=split.actor))
