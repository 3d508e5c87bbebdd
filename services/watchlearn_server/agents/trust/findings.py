"""What `trust` tells its user: the groups that it found, their returns, and its trust."""

import math

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.findings import Findings, GroupFinding
from watchlearn.models.statistics import Estimate
from watchlearn_server.agents.trust.clone_pool import CORRECTION_SLOT, ClonePool
from watchlearn_server.agents.trust.policy_store import DEPLOYED_SNAPSHOT
from watchlearn_server.agents.trust.returns import (
    FIRST_CLONE,
    LEARNER,
    RANDOM_BASELINE,
    ReturnLog,
    get_t_quantile,
)
from watchlearn_server.agents.trust.selection import PolicySelector
from watchlearn_server.agents.trust.state import NO_NETWORK
from watchlearn_server.agents.trust.teacher_log import ALL_GROUPS, TeacherLog

KEEP_TOLERANCE = 0.1  # Of the range from random play to the best clone.
_TRUST_SCALE = 0.1  # The lead, as a share of the span of returns, that gets a trust of 0.75.


def _list_clones(pool: ClonePool, teacher: int) -> list[int]:
    slots = [slot for slot in pool.rank_slots() if pool.slots[slot].teacher == teacher]
    return [FIRST_CLONE + slot for slot in slots]


def compute_trust(pool: ClonePool, log: ReturnLog, teacher: int) -> float:
    """From 0 to 1. It is a half if the teacher's best clone scores as the learner does."""
    clones = _list_clones(pool, teacher)
    best = log.find_best(clones)
    if best is None or log.episode_counts[LEARNER] == 0:
        return 0.5 if clones else 0.0
    difference = log.summarize(best).mean - log.summarize(LEARNER).mean
    return 0.5 + math.atan(difference / (_TRUST_SCALE * log.get_return_range())) / math.pi


def _estimate_return(log: ReturnLog, policy: int | None) -> Estimate:
    returns = [] if policy is None else [each.episode_return for each in log.get_outcomes(policy)]
    if len(returns) < 2:
        return Estimate(value=returns[0] if returns else None)
    mean, error = float(np.mean(returns)), float(np.std(returns, ddof=1)) / math.sqrt(len(returns))
    radius = get_t_quantile(len(returns) - 1, 0.975) * error
    return Estimate(value=mean, low=mean - radius, high=mean + radius)


def _describe_deployment(pool: ClonePool, selector: PolicySelector) -> str:
    network, index = selector.deployment.network, selector.incumbent - FIRST_CLONE
    if network in (NO_NETWORK, DEPLOYED_SNAPSHOT):
        return "the learner" if network == NO_NETWORK else "a snapshot of the learner"
    if index <= CORRECTION_SLOT:
        return "the clone of the corrections" if index == CORRECTION_SLOT else "an earlier clone"
    slot = pool.slots[index]
    name = pool.get_log(slot.teacher).describe_selection(slot.groups)
    return f"the clone of {pool.teachers[slot.teacher].label} ({name})"


def _find_kept_episodes(pool: ClonePool, selector: PolicySelector) -> list[NDArray[np.bool_]]:
    """For each teacher, those of the clones that are about as good as the best.

    A group's own clone decides. A tercile or a union counts only where that one is not as good.
    """
    kept = [np.zeros(len(pool.get_log(i).lengths), np.bool_) for i in range(len(pool.teachers))]
    log = selector.log
    clones = [FIRST_CLONE + slot for slot in pool.rank_slots() if slot != CORRECTION_SLOT]
    useful = list(filter(selector.beats_random_baseline, clones))
    if (best := log.find_best(useful)) is None:
        return kept
    best_mean = log.summarize(best).mean
    threshold = best_mean - KEEP_TOLERANCE * (best_mean - log.summarize(RANDOM_BASELINE).mean)
    near_best = [pool.slots[c - FIRST_CLONE] for c in useful if log.summarize(c).mean >= threshold]
    near_best.sort(key=lambda slot: (slot.groups == ALL_GROUPS, slot.groups.bit_count()))
    for slot in near_best:
        is_member = pool.get_log(slot.teacher).find_episodes(slot.groups)
        if not kept[slot.teacher][is_member].any():
            kept[slot.teacher] |= is_member
    return kept


def _list_parts(teacher_log: TeacherLog, is_kept: NDArray[np.bool_]) -> list[int]:
    """Selections that hold each episode once: the groups, or the terciles of a partly kept one."""
    group_count, parts = len(teacher_log.group_names) if len(is_kept) else 0, []
    for groups in [1 << i for i in range(group_count)] if group_count != 1 else [ALL_GROUPS]:
        verdicts = is_kept[teacher_log.find_episodes(groups)]
        parts += [groups] if verdicts.all() == verdicts.any() else teacher_log.list_terciles(groups)
    return parts


def create_findings(
    pool: ClonePool, selector: PolicySelector, with_episodes: bool
) -> Findings | None:
    """None if the agent has only ever been its base algorithm."""
    log, findings = selector.log, []
    if not (pool.teachers or pool.rank_slots() or selector.incumbent != LEARNER):
        return None
    kept_episodes = _find_kept_episodes(pool, selector)
    for teacher, info in enumerate(pool.teachers):
        teacher_log = pool.get_log(teacher)
        parts = _list_parts(teacher_log, kept_episodes[teacher])
        clones = {groups: list[int]() for groups in [*parts, ALL_GROUPS] if parts}
        for clone in _list_clones(pool, teacher):
            clones.setdefault(int(pool.slots[clone - FIRST_CLONE].groups), []).append(clone)
        for groups, policies in clones.items():
            is_member, is_deployed = (
                teacher_log.find_episodes(groups),
                selector.incumbent in policies,
            )
            shown = selector.incumbent if is_deployed else log.find_best(policies)
            episode_ids = teacher_log.episode_ids[is_member].tolist()
            is_listed = with_episodes and groups in parts and info.is_dataset
            finding = GroupFinding(
                teacher=info.label,
                group=teacher_log.describe_selection(groups),
                episode_count=len(episode_ids),
                step_count=teacher_log.count_steps(groups),
                clone_return=_estimate_return(log, shown),
                trial_count=int(log.episode_counts[policies].sum()),
                is_deployed=is_deployed,
                keep=bool(kept_episodes[teacher][is_member].all()),
                episodes=list(map(info.get_episode_label, episode_ids)) if is_listed else [],
            )
            findings.append(finding)
    return Findings(
        deployed=_describe_deployment(pool, selector),
        deployed_return=_estimate_return(log, selector.incumbent),
        random_return=_estimate_return(log, RANDOM_BASELINE),
        groups=findings,
    )
