"""The `trust` agent: it clones its teachers, deploys the best policy, and learns to pass it.

This module is the compiled part, which acts and observes. Between episodes it calls a `Supervisor`,
which decides who controls the next one. docs/trust.md has the method.
"""

from typing import NamedTuple

import numpy as np

from watchlearn.models.agents import TrustSettings
from watchlearn.models.findings import Findings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.base import AgentContext, Counters, LearnerSplit
from watchlearn_server.agents.base_algorithm import BaseAlgorithm, create_base_algorithm
from watchlearn_server.agents.env_states import Decision, EnvOptions
from watchlearn_server.agents.policy import Policy
from watchlearn_server.agents.trust.returns import Outcome
from watchlearn_server.agents.trust.state import (
    NO_NETWORK,
    CorrectionBuffer,
    EpisodePlan,
    EpisodeTotals,
    TrustCounters,
)
from watchlearn_server.agents.trust.supervisor import Supervisor
from watchlearn_server.jit import (
    Array,
    BoolArray,
    PythonCallback,
    RecordArray,
    copy_into,
    jit_struct,
)
from watchlearn_server.state_tree import Scope, Scoped, State

MAX_SCORED_STEPS = 5000  # A longer episode is scored in segments.
MIN_STALL_STEPS = 30


class EpisodeCallback(PythonCallback):
    """Connects one set of environments to the agent's supervisor."""

    def __init__(self, supervisor: Supervisor, learner_policy: Policy, env_count: int) -> None:
        self.supervisor, self.learner_policy = supervisor, learner_policy
        self.plans = EpisodePlan.create_array(env_count)
        self.totals = EpisodeTotals.create_array(env_count)
        self._plan_rows, self._total_rows = np.asarray(self.plans), np.asarray(self.totals)

    def plan_episode(self, env_index: int) -> None:
        rows = self._plan_rows
        running = rows["policy"][rows["is_scored"]].tolist() if len(rows) > 1 else []
        rows[env_index] = True, True, *self.supervisor.plan_episode(running, self.learner_policy)

    def record_episode(self, env_index: int) -> None:
        _, _, policy, version, *_, handover_step = self._plan_rows.item(env_index)
        outcome = Outcome(*self._total_rows.item(env_index)[: len(Outcome._fields)])
        self.supervisor.record_episode(policy, version, outcome, is_assisted=handover_step > 0)


@jit_struct
class Trust(NamedTuple):
    base: BaseAlgorithm
    counters: TrustCounters
    frozen_policies: list[Policy]
    corrections: CorrectionBuffer
    callback: EpisodeCallback
    plans: RecordArray[EpisodePlan]
    totals: RecordArray[EpisodeTotals]
    cycle_references: (
        Array  # For each environment, an earlier observation that a loop would repeat.
    )

    @staticmethod
    def create(settings: TrustSettings, context: AgentContext) -> Trust:
        base, counters = create_base_algorithm(settings, context), TrustCounters()
        corrections = CorrectionBuffer.create(context.spaces)
        supervisor = Supervisor(settings, context, base.get_policy(), counters, corrections)
        callback = EpisodeCallback(supervisor, base.get_policy(), env_count=1)
        return Trust(
            base.with_prior(supervisor.prior),
            counters,
            supervisor.store.policies,
            corrections,
            callback,
            callback.plans,
            callback.totals,
            np.zeros_like(base.env_states.observations),
        )

    def get_state(self) -> State:
        episodes = {
            "plans": self.plans,
            "totals": self.totals,
            "cycle_references": self.cycle_references,
        }
        return {
            "base": self.base,
            "counters": self.counters,
            "corrections": self.corrections,
            "supervisor": self.callback.supervisor,
            "episodes": Scoped(Scope.ENV, episodes),
        }

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        self.base.observe_first(env_index, observation, mask)

    def prepare_actions(self) -> None:
        self.base.prepare_actions()

    def select_action(self, env_index: int, action: Array) -> Decision:
        plan, states = self.plans[env_index], self.base.env_states
        if not plan.is_started:
            self.callback.plan_episode(env_index)
        if plan.network == NO_NETWORK:
            return self.base.select_action(env_index, action)
        policy = self.frozen_policies[plan.network]
        policy.select_action(
            states.observations[env_index], states.masks[env_index], self.base.rng, action
        )
        decision = states.decisions[env_index]
        decision.is_hold, decision.reason, decision.teacher = False, plan.reason, plan.teacher
        decision.policy_version = policy.network.get_update_count()
        return decision

    def observe_correction(self, env_index: int, rejected_action: Array) -> None:
        """The base algorithm learns the rejected action as one that ends the episode badly."""
        base, states = self.base, self.base.env_states
        base.truncate_episode(env_index, True)
        observation, mask = states.observations[env_index], states.masks[env_index]
        penalty = self.counters.min_discounted_return
        base.observe(env_index, rejected_action, penalty, observation, mask, True, False)
        base.counters.step_count -= 1
        base.counters.episode_count -= 1
        self.totals[env_index].is_corrected = True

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
        counters, plan, totals = self.counters, self.plans[env_index], self.totals[env_index]
        if totals.is_corrected:
            self.corrections.add(self.base.env_states.observations[env_index], action)
            totals.corrected_steps += 1
            counters.corrected_steps += 1
            totals.is_corrected = False
        self.base.observe(env_index, action, reward, observation, mask, terminated, truncated)
        counters.step_count += 1
        totals.step_count += 1
        totals.episode_return += reward
        totals.discounted_return += totals.discount * reward
        totals.discount *= self.base.config.gamma
        if plan.network != NO_NETWORK:
            counters.copied_steps += self.frozen_policies[plan.network].is_clone
            totals.is_stalled = not terminated and self.is_looping(env_index, observation)
            if totals.is_stalled and plan.handover_step == 0:
                self.record_episode(env_index)
            if totals.is_stalled or totals.step_count == plan.handover_step:
                plan.network, totals.is_stalled = NO_NETWORK, False
        if terminated or truncated or totals.step_count >= MAX_SCORED_STEPS:
            self.finish_episode(env_index)

    def is_looping(self, env_index: int, observation: Array) -> bool:
        """With no time limit, a frozen policy could repeat a cycle without reward for ever."""
        totals, reference = self.totals[env_index], self.cycle_references[env_index]
        period = max(2 * self.counters.max_demonstration_length, MIN_STALL_STEPS)
        if totals.step_count % period == 0:
            copy_into(observation, reference)
            return False
        is_looping = totals.step_count > period and totals.episode_return <= 0
        for i in range(len(observation) if is_looping else 0):
            is_looping &= observation[i] == reference[i]
        return is_looping

    def record_episode(self, env_index: int) -> None:
        if self.plans[env_index].is_scored:
            self.plans[env_index].is_scored = False
            self.callback.record_episode(env_index)

    def finish_episode(self, env_index: int) -> None:
        totals, counters = self.totals[env_index], self.counters
        if totals.step_count == 0:
            return
        self.record_episode(env_index)
        counters.min_discounted_return = min(
            counters.min_discounted_return, totals.discounted_return
        )
        totals.episode_return, totals.discounted_return, totals.discount = 0.0, 0.0, 1.0
        totals.step_count = totals.corrected_steps = 0
        self.plans[env_index].is_started = False

    def update(self) -> None:
        self.base.update()

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        self.base.truncate_episode(env_index, is_gap)
        if not is_gap:
            self.finish_episode(env_index)

    def get_policy(self) -> Policy:
        return self.callback.supervisor.get_deployed_policy() or self.callback.learner_policy

    def get_counters(self) -> Counters:
        counters = self.counters
        activity = {"watched": counters.watched_steps, "copied": counters.copied_steps}
        return Counters(int(counters.step_count), activity)

    def with_envs(self, options: EnvOptions) -> Trust:
        return self._with_base(self.base.with_envs(options))

    def _with_base(self, base: BaseAlgorithm) -> Trust:
        observations = base.env_states.observations
        callback = EpisodeCallback(self.callback.supervisor, base.get_policy(), len(observations))
        return self._replace(
            base=base,
            callback=callback,
            plans=callback.plans,
            totals=callback.totals,
            cycle_references=np.zeros_like(observations),
        )

    def is_finite(self) -> bool:
        return self.base.is_finite()

    def get_trust(self) -> list[float]:
        return self.callback.supervisor.get_trust()

    def get_findings(self, with_episodes: bool) -> Findings | None:
        return self.callback.supervisor.get_findings(with_episodes)

    def discard_demonstrations(self, teacher: int, position: int) -> None:
        self.callback.supervisor.discard_demonstrations(teacher, position)

    def split_learner(self, spaces: Spaces, queue_capacity: int) -> LearnerSplit:
        split = self.base.split_learner(spaces, queue_capacity)
        return split._replace(actor=self._with_base(split.actor))
