"""Which policy is deployed, and which runs next. It knows policies only by their returns."""

from collections.abc import Container, Sequence

from watchlearn_server.agents.trust.returns import (
    DEPLOYED,
    LEARNER,
    PAST_SNAPSHOTS,
    RANDOM_BASELINE,
    SHORT_WINDOW,
    SNAPSHOT,
    WINDOW,
    Outcome,
    ReturnLog,
)
from watchlearn_server.agents.trust.state import NO_NETWORK, Deployment, Schedule
from watchlearn_server.state_tree import Scope, Scoped, State

RANDOM_EPISODES = 2  # They set the lower end of the range of returns.
MIN_EFFECT_SIZE = 0.03  # As a share of that range. A smaller lead is not worth more trials.
MIN_TRIAL_EPISODES = 4  # Before a trailing policy is rejected.
PRIOR_HALF_LIFE = 10_000  # Steps.


class PolicySelector:
    """The incumbent is the row of the deployed policy. A challenger is a clone or the snapshot.

    Until some clone has shown that it is better than the learner, the deployment is provisional.
    It is then the most promising clone, or else the learner itself, and nothing limits learning.
    """

    def __init__(
        self,
        clone_count: int,
        trial_share: float,
        max_return_drop: float | None,
        variants: Container[int] = (),
    ) -> None:
        """`variants` are further clones of steps that have one, and seldom differ much."""
        self._variants = variants
        self.log = ReturnLog(clone_count)
        self.deployment, self.schedule = Deployment(), Schedule(incumbent=DEPLOYED)
        self._trial_share, self._max_return_drop = trial_share, max_return_drop

    def get_state(self) -> State:
        return {
            "returns": self.log,
            "deployment": self.deployment,
            "schedule": Scoped(Scope.RUN, self.schedule),
        }

    @property
    def incumbent(self) -> int:
        return LEARNER if self.deployment.network == NO_NETWORK else int(self.schedule.incumbent)

    def get_score_scale(self) -> float:
        """From the mean score of random play to the incumbent's."""
        log = self.log
        if log.episode_counts[RANDOM_BASELINE] == 0 or log.episode_counts[self.incumbent] == 0:
            return 0.0
        return max(log.summarize(self.incumbent).mean - log.summarize(RANDOM_BASELINE).mean, 0.0)

    def record(self, policy: int, outcome: Outcome, is_assisted: bool = False) -> None:
        """An assisted episode is one of the learner's that the incumbent started."""
        log, deployment = self.log, self.deployment
        if policy == SNAPSHOT and log.episode_counts[SNAPSHOT] == 0:
            log.record(PAST_SNAPSHOTS, outcome)
        if policy == LEARNER and not is_assisted:
            deployment.learning_episodes += 1
            limit = RANDOM_EPISODES if deployment.is_confirmed else SHORT_WINDOW
            if log.episode_counts[RANDOM_BASELINE] < limit:
                log.record(RANDOM_BASELINE, outcome)
        if not is_assisted:
            log.record(policy, outcome)
        if deployment.is_confirmed:
            self._update_return_budget(policy, outcome)
        self._update_trial_budget(policy, outcome.step_count)

    def _update_trial_budget(self, policy: int, step_count: int) -> None:
        """It is bounded both ways, so that snapshots are tried at a steady rate."""
        schedule, share = self.schedule, self._trial_share
        if policy == LEARNER:
            schedule.trial_step_budget = min(schedule.trial_step_budget, 0) + step_count * share / (
                1 - share
            )
        elif policy != self.incumbent:
            schedule.trial_step_budget = max(
                schedule.trial_step_budget - step_count, -2 * step_count
            )

    def _update_return_budget(self, policy: int, outcome: Outcome) -> None:
        """The prior's weight rises while the budget is overdrawn, and falls otherwise."""
        schedule = self.schedule
        if self._max_return_drop is not None:
            is_incumbent = policy == self.incumbent
            regret = 0.0 if is_incumbent else self._compute_regret(self.log.compute_score(outcome))
            schedule.return_budget = min(
                schedule.return_budget + self._max_return_drop - regret, 1.0
            )
        half_lives = outcome.step_count / PRIOR_HALF_LIFE
        factor = 2 ** (half_lives if schedule.return_budget < 0 else -half_lives)
        schedule.prior_weight = min(schedule.prior_weight * factor, 1.0)

    def _compute_regret(self, score: float) -> float:
        """How far a score is below the incumbent's mean, as a share of the range."""
        scale = self.get_score_scale() or self.log.get_return_range()
        return (self.log.summarize(self.incumbent).mean - score) / scale

    def select_deployed_policy(self, clones: Sequence[int]) -> int:
        """Returns the policy to deploy now. `clones` has the most promising first."""
        log, incumbent = self.log, self.incumbent
        challengers = self._rank_challengers([*clones, SNAPSHOT])
        for challenger in challengers:
            if log.compare_means(challenger, incumbent).is_significant:
                self.deployment.is_confirmed |= self._beats_learner(challenger)
                return challenger
        if SNAPSHOT in challengers and not self._is_snapshot_promising():
            log.clear(SNAPSHOT)
        if self.deployment.is_confirmed or self._beats_learner(incumbent):
            self.deployment.is_confirmed = True
            return incumbent
        candidates = [] if incumbent == LEARNER else [incumbent]
        if self.deployment.learning_episodes <= SHORT_WINDOW:
            candidates += challengers + [
                clone for clone in clones if log.episode_counts[clone] == 0
            ]
        candidates = [policy for policy in candidates if not self._always_stalls(policy)]
        if best := next(filter(self._is_ahead_of_learner, candidates), None):
            return best
        has_few_trials = (
            incumbent in candidates and log.episode_counts[incumbent] < MIN_TRIAL_EPISODES
        )
        return (
            incumbent if has_few_trials and self._could_be_better(incumbent, LEARNER) else LEARNER
        )

    def set_incumbent(self, policy: int, network: int) -> None:
        """`network` is the index of the frozen network that now holds `policy`."""
        if policy == SNAPSHOT:
            self.log.move(SNAPSHOT, DEPLOYED)
        self.schedule.incumbent = max(policy, DEPLOYED)
        self.deployment.network = network

    def withdraw_deployment(self) -> None:
        self.set_incumbent(LEARNER, NO_NETWORK)
        self.deployment.is_confirmed = False
        self.log.clear(SNAPSHOT)

    def beats_random_baseline(self, policy: int) -> bool:
        summary, baseline = self.log.summarize(policy), self.log.summarize(RANDOM_BASELINE)
        return min(summary.size, baseline.size) > 0 and summary.mean > baseline.mean

    def _rank_challengers(self, policies: Sequence[int]) -> list[int]:
        """Those that have been tried, from the highest mean score."""
        log, incumbent = self.log, self.incumbent
        if log.episode_counts[incumbent] == 0:
            return []
        tried = [each for each in policies if each != incumbent and log.episode_counts[each]]
        return sorted(tried, key=lambda policy: -log.summarize(policy).mean)

    def _beats_learner(self, policy: int) -> bool:
        counts = self.log.episode_counts
        has_scores = policy != LEARNER and counts[policy] > 0 and counts[LEARNER] > 0
        return bool(has_scores) and self.log.compare_means(policy, LEARNER).is_significant

    def _is_ahead_of_learner(self, policy: int) -> bool:
        """With no episodes to compare, a clone is assumed to be."""
        summary, learner = self.log.summarize(policy), self.log.summarize(LEARNER)
        return min(summary.size, learner.size) == 0 or summary.mean > learner.mean

    def _always_stalls(self, policy: int) -> bool:
        return {outcome.is_stalled for outcome in self.log.get_outcomes(policy)} == {True}

    def _has_higher_mean(self, challenger: int) -> bool:
        """Whether its lead is relevant, and more episodes could still confirm it."""
        summary, incumbent = self.log.summarize(challenger), self.log.summarize(self.incumbent)
        is_deterministic = summary.squared_deviations == incumbent.squared_deviations == 0
        min_difference = 0.0 if is_deterministic else MIN_EFFECT_SIZE * self.get_score_scale()
        return summary.size < WINDOW and summary.mean - incumbent.mean > min_difference

    def _is_snapshot_promising(self) -> bool:
        """A newer snapshot is free and probably better, so a doubtful one is not tried for long."""
        if self.log.episode_counts[SNAPSHOT] < MIN_TRIAL_EPISODES:
            return self._has_higher_mean(SNAPSHOT)
        difference = self.log.compare_means(SNAPSHOT, self.incumbent)
        return self._has_higher_mean(SNAPSHOT) and difference.value > difference.standard_error

    def _could_be_better(self, clone: int, other: int | None = None) -> bool:
        """Whether its lead would be relevant, if its mean were one standard error higher."""
        difference = self.log.compare_means(clone, other or self.incumbent)
        is_undecided = (
            difference.value + difference.standard_error > MIN_EFFECT_SIZE * self.get_score_scale()
        )
        return is_undecided and self.log.episode_counts[clone] < WINDOW

    def _is_worth_retrying(self, clone: int) -> bool:
        return (
            self._has_higher_mean(clone)
            if clone in self._variants
            else self._could_be_better(clone)
        )

    def _select_less_tried(self, challenger: int, incumbent: int) -> int:
        sizes = [self.log.summarize(policy).size for policy in (challenger, incumbent)]
        return incumbent if sizes[1] < sizes[0] else challenger

    def _is_trial_urgent(self, clone: int) -> bool:
        has_few_trials = self.log.episode_counts[clone] < MIN_TRIAL_EPISODES
        if clone in self._variants:
            return has_few_trials and self._has_higher_mean(clone)
        return self._has_higher_mean(clone) or (has_few_trials and self._could_be_better(clone))

    def select_trial(self, clones: Sequence[int], running: Sequence[int]) -> int | None:
        """A policy that the choice among clones waits for. `running` has other environments'."""
        counts, incumbent = self.log.episode_counts, self.incumbent
        if not clones and incumbent == LEARNER:
            return None
        candidates = [incumbent] if counts[incumbent] == 0 else []
        if self._max_return_drop != 0 and counts[RANDOM_BASELINE] < RANDOM_EPISODES:
            candidates.append(LEARNER)
        candidates += [clone for clone in clones if counts[clone] == 0]
        for challenger in filter(self._is_trial_urgent, self._rank_challengers(clones)):
            candidates.append(self._select_less_tried(challenger, incumbent))
        return next((policy for policy in candidates if policy not in running), None)

    def select_behaviour_policy(self, clones: Sequence[int], running: Sequence[int]) -> int:
        """The learner, a trial within `trial_share`, or the incumbent if the budget is spent."""
        incumbent, schedule = self.incumbent, self.schedule
        is_provisional = incumbent != LEARNER and not self.deployment.is_confirmed
        if is_provisional and self._max_return_drop != 0:
            policy = self._select_less_tried(incumbent, LEARNER)
            if policy not in running:
                return policy
        if not self._is_within_budget(running):
            return incumbent
        if self.log.episode_counts[SNAPSHOT] and SNAPSHOT not in running:
            return self._select_less_tried(SNAPSHOT, incumbent)
        if schedule.trial_step_budget <= 0:
            return LEARNER
        options = [SNAPSHOT] if self.deployment.is_confirmed else []
        if (
            options and self.log.episode_counts[incumbent] < MIN_TRIAL_EPISODES
        ):  # It may have been lucky.
            options.append(incumbent)
        if challenger := next(
            filter(self._is_worth_retrying, self._rank_challengers(clones)), None
        ):
            options.append(self._select_less_tried(challenger, incumbent))
        options = [policy for policy in options if policy not in running]
        if not options:
            schedule.trial_step_budget = 0
            return LEARNER
        schedule.retrial_count += 1
        return options[schedule.retrial_count % len(options)]

    def _is_within_budget(self, running: Sequence[int]) -> bool:
        """Episodes that are still running are expected to cost what the learner's last did."""
        log, incumbent = self.log, self.incumbent
        if self._max_return_drop is None or incumbent == LEARNER:
            return True
        if self._max_return_drop == 0 or not self.deployment.is_confirmed:
            return False
        non_incumbent_count = len(running) - list(running).count(incumbent)
        has_history = non_incumbent_count and log.episode_counts[LEARNER]
        expected_regret = self._compute_regret(log.summarize(LEARNER).mean) if has_history else 1.0
        expected_cost = non_incumbent_count * max(expected_regret - self._max_return_drop, 0)
        return self.schedule.return_budget >= expected_cost

    def is_learner_far_behind(self) -> bool:
        """Whether it gets less than halfway from random play to the incumbent."""
        learner = self.log.summarize(LEARNER)
        has_scores = self.deployment.is_confirmed and learner.size > 0
        return has_scores and self._compute_regret(learner.mean) > 0.5
