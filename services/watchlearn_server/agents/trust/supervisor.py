"""What `trust` does between episodes: it trains clones, deploys policies and plans episodes."""

import math
import threading
from typing import NamedTuple

from watchlearn.models.agents import TrustSettings
from watchlearn.models.findings import Findings
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.agents.env_states import NO_TEACHER, Reason
from watchlearn_server.agents.policy import Policy
from watchlearn_server.agents.prior import Prior, PriorChoice
from watchlearn_server.agents.trust import findings
from watchlearn_server.agents.trust.clone_pool import CORRECTION_SLOT, ClonePool
from watchlearn_server.agents.trust.policy_store import (
    DEPLOYED_SNAPSHOT,
    TRIAL_SNAPSHOT,
    PolicyStore,
    get_clone_network,
)
from watchlearn_server.agents.trust.returns import (
    DEPLOYED,
    FIRST_CLONE,
    LEARNER,
    SNAPSHOT,
    Outcome,
)
from watchlearn_server.agents.trust.selection import PolicySelector
from watchlearn_server.agents.trust.state import NO_NETWORK, CorrectionBuffer, TrustCounters
from watchlearn_server.state_tree import Scope, Scoped, State

STEP_CONTROL_RETURN_DROP = 0.1
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples cover [0, 1) evenly.


class Plan(NamedTuple):
    """The last fields of an `EpisodePlan`."""

    policy: int
    version: int
    network: int = NO_NETWORK
    reason: int = Reason.OWN
    teacher: int = NO_TEACHER
    handover_step: int = 0


class Supervisor:
    def __init__(
        self,
        settings: TrustSettings,
        context: AgentContext,
        learner_policy: Policy,
        counters: TrustCounters,
        corrections: CorrectionBuffer,
    ) -> None:
        max_drop = settings.max_return_drop
        if max_drop == "auto":
            max_drop = STEP_CONTROL_RETURN_DROP if context.is_step_control else None
        self._counters, self._jump_start = counters, settings.jump_start
        self._pool = ClonePool(settings, context, counters, corrections, self._replace_clone)
        slot_count = len(self._pool.slots)
        variants = [FIRST_CLONE + slot for slot in self._pool.extra_slots]
        self._selector = PolicySelector(slot_count, settings.trial_share, max_drop, variants)
        self._log, self._deployment = self._selector.log, self._selector.deployment
        self.store = PolicyStore(settings, context.spaces, learner_policy, slot_count)
        deployable = self.store.policies[: DEPLOYED_SNAPSHOT + 1]
        self.prior = Prior(  # With activations of its own, because updates may run in a thread.
            [
                p._replace(network=p.network.share_parameters(settings.batch_size))
                for p in deployable
            ],
            PriorChoice(),
        )
        self._lock = threading.Lock()  # A stream that is being opened gets the policy in a thread.

    def get_state(self) -> State:
        return {
            "selector": self._selector,
            "policies": self.store,
            "pool": self._pool,
            "prior": Scoped(Scope.RUN, self.prior.choice),
        }

    def get_deployed_policy(self) -> Policy | None:
        """None while the learner is deployed. Datasets are read first, if they have not been."""
        with self._lock:
            if self._pool.read_teachers(only_unread_datasets=True):
                self._update_deployment()
        network = self._deployment.network
        return None if network == NO_NETWORK else self.store.policies[network]

    def _list_clones(self) -> list[int]:
        return [FIRST_CLONE + slot for slot in self._pool.rank_slots()]

    def plan_episode(self, running: list[int], learner_policy: Policy) -> Plan:
        """`running` has the policies that control the other environments."""
        selector = self._selector
        with self._lock:
            if self._pool.read_teachers():
                self._update_deployment()
            self._split_group()
            policy = selector.select_trial(self._list_clones(), running)
            if policy is None and self._add_clone(running):
                policy = selector.select_trial(self._list_clones(), running)
            if policy is None:
                policy = selector.select_behaviour_policy(self._list_clones(), running)
        if policy == SNAPSHOT and self._log.episode_counts[SNAPSHOT] == 0:
            self.store.store(TRIAL_SNAPSHOT, learner_policy)
        version = int(self._log.versions[policy])
        if policy != LEARNER:
            return self._plan_frozen_episode(policy, version)
        if handover_step := self._select_handover_step():
            plan = self._plan_frozen_episode(selector.incumbent, version)
            return plan._replace(policy=LEARNER, handover_step=handover_step)
        return Plan(LEARNER, version)

    def _plan_frozen_episode(self, policy: int, version: int) -> Plan:
        network, slot = self._get_network(policy), policy - FIRST_CLONE
        reason = Reason.COPIED if self.store.policies[network].is_clone else Reason.OWN
        teacher = self._pool.slots[slot].teacher if slot >= 0 else NO_TEACHER
        return Plan(policy, version, network, reason, teacher)

    def _get_network(self, policy: int) -> int:
        if policy >= FIRST_CLONE:
            slot = policy - FIRST_CLONE
            return get_clone_network(slot, self._pool.slots[slot].is_linear)
        return TRIAL_SNAPSHOT if policy == SNAPSHOT else self._deployment.network

    def _select_handover_step(self) -> int:
        """The incumbent starts some episodes of a learner that is far behind (Jump-Start RL)."""
        if not self._selector.is_learner_far_behind():
            return 0
        sample = self._counters.step_count * _GOLDEN_RATIO % 1
        outcomes = self._log.get_outcomes(self._selector.incumbent)
        if sample >= self._jump_start or not outcomes:
            return 0
        mean_length = sum(outcome.step_count for outcome in outcomes) / len(outcomes)
        return 1 + int(sample / self._jump_start * mean_length)

    def _split_group(self) -> None:
        """After the first trials: the deployed clone's group, once its deployment is confirmed.

        If no group's clone is deployed, the largest group is the likeliest to mix operators.
        """
        pool, slots = self._pool, self._pool.list_group_slots()
        if not slots or not self._log.episode_counts[self._list_clones()].all():
            return
        if (incumbent_slot := self._selector.incumbent - FIRST_CLONE) in slots:
            if self._deployment.is_confirmed:
                pool.add_tercile_clones(incumbent_slot)
        elif not pool.has_tercile_clones():
            pool.add_tercile_clones(slots[0])

    def _add_clone(self, running: list[int]) -> bool:
        """Of new corrections, or another of the best steps once all clones have been tried."""
        pool, log, clones = self._pool, self._log, self._list_clones()
        if pool.has_new_corrections() and FIRST_CLONE + CORRECTION_SLOT not in running:
            useful = filter(self._selector.beats_random_baseline, clones)
            best = log.find_best(each for each in useful if each != FIRST_CLONE + CORRECTION_SLOT)
            pool.read_corrections(None if best is None else best - FIRST_CLONE)
            return True
        if not (clones and pool.has_extra_slot() and log.episode_counts[clones].all()):
            return False
        if self._deployment.is_confirmed:
            slot = self._selector.incumbent - FIRST_CLONE
            return slot > CORRECTION_SLOT and pool.add_extra_clone(slot)
        if self._selector.incumbent != LEARNER:
            return False
        # If no clone is of use, a linear one may have been too simple for its teacher.
        slot = max(clones, key=lambda clone: log.summarize(clone).mean) - FIRST_CLONE
        needs_nonlinear_clone = (
            pool.slots[slot].is_linear and not pool.slots[pool.extra_slots[0]].is_used
        )
        return needs_nonlinear_clone and slot != CORRECTION_SLOT and pool.add_extra_clone(slot)

    def _replace_clone(self, slot: int, clone: Policy | None) -> None:
        """The slot's previous clone stays deployed, if it was."""
        policy, schedule = FIRST_CLONE + slot, self._selector.schedule
        if schedule.incumbent == policy:
            self._log.move(policy, DEPLOYED)
            schedule.incumbent = DEPLOYED
        self._log.clear(policy)
        if clone is not None:
            self.store.store(self._get_network(policy), clone)

    def record_episode(
        self, policy: int, version: int, outcome: Outcome, is_assisted: bool
    ) -> None:
        with self._lock:
            if version == self._log.versions[policy]:  # Otherwise it was replaced meanwhile.
                self._selector.record(policy, outcome, is_assisted)
                self._update_deployment()

    def _update_deployment(self) -> None:
        selector, deployment, clones = self._selector, self._deployment, self._list_clones()
        if not clones and deployment.network == NO_NETWORK:
            return
        if (policy := selector.select_deployed_policy(clones)) != selector.incumbent:
            is_frozen = policy != LEARNER
            network = self.store.deploy(self._get_network(policy)) if is_frozen else NO_NETWORK
            selector.set_incumbent(policy, network)
        self._update_prior()

    def _update_prior(self) -> None:
        choice, deployment = self.prior.choice, self._deployment
        choice.index = max(deployment.network, 0)
        choice.weight = self._selector.schedule.prior_weight * deployment.is_confirmed

    def discard_demonstrations(self, teacher: int, position: int) -> None:
        """A deployed clone may have been trained on those steps, so it is withdrawn."""
        with self._lock:
            if not self._pool.has_read_beyond(teacher, position):
                return
            slot, network = self._selector.incumbent - FIRST_CLONE, self._deployment.network
            is_clone = network not in (NO_NETWORK, DEPLOYED_SNAPSHOT)
            if is_clone and (slot < 0 or self._pool.slots[slot].teacher == teacher):
                self._selector.withdraw_deployment()
                self._update_prior()
            self._pool.remove_teacher(teacher)

    def get_trust(self) -> list[float]:
        teachers = range(len(self._pool.teachers))
        return [findings.compute_trust(self._pool, self._log, teacher) for teacher in teachers]

    def get_findings(self, with_episodes: bool) -> Findings | None:
        with self._lock:
            return findings.create_findings(self._pool, self._selector, with_episodes)
