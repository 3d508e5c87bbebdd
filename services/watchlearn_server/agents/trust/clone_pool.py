"""The clones of `trust`: what each is trained on, and when."""

import itertools
from collections.abc import Callable

import numpy as np

from watchlearn.models.agents import TrustSettings
from watchlearn.models.datasets import MAX_NAMED_GROUPS
from watchlearn_server.agents.base import AgentContext, TeacherInfo
from watchlearn_server.agents.clone import CloningDataset
from watchlearn_server.agents.env_states import NO_TEACHER
from watchlearn_server.agents.policy import Policy
from watchlearn_server.agents.trust.cloning import train_clone
from watchlearn_server.agents.trust.grouping import MAX_GROUPS
from watchlearn_server.agents.trust.state import (
    CloneSlot,
    CorrectionBuffer,
    ReadProgress,
    TrustCounters,
)
from watchlearn_server.agents.trust.teacher_log import ALL_GROUPS, TeacherLog
from watchlearn_server.state_tree import Scope, Scoped

CORRECTION_SLOT = 0
TERCILE_CLONES = 2  # Of the best group's shortest episodes, and of its longest.
EXTRA_CLONES = 3  # Of the best group. Clones of the same steps differ much in their returns.
# A source is read again when it has grown by this factor, or else when the agent has taken this
# many steps for each update that its clones took. An operator's time is worth the most.
_DATASET_SCHEDULE, _AGENT_SCHEDULE, _CORRECTION_SCHEDULE = (1.25, 4.0), (2.0, 4.0), (1.25, 0.25)


def count_slots(group_by: str) -> int:
    """One for each group that the teacher may have, and one for its whole log."""
    return 1 + {"none": 0, "auto": MAX_GROUPS}.get(group_by, MAX_NAMED_GROUPS)


class ClonePool:
    def __init__(
        self,
        settings: TrustSettings,
        context: AgentContext,
        counters: TrustCounters,
        corrections: CorrectionBuffer,
        replace_clone: Callable[[int, Policy | None], None],
    ) -> None:
        """`replace_clone` is given a slot with its new clone, or with None if it is now unused."""
        self._settings, self._context, self._counters = settings, context, counters
        self._corrections, self._replace_clone = corrections, replace_clone
        self._rings = np.asarray(context.demonstrations.teacher_buffers)
        self.teachers = list(context.teachers) or [TeacherInfo("")] * len(self._rings)
        sizes = [1, *([TERCILE_CLONES, EXTRA_CLONES] if self.teachers else [0, 0])]
        sizes += [count_slots(info.group_by) for info in self.teachers]
        ranges = itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes)))
        self._tercile_slots, self.extra_slots, *self._teacher_slots = ranges
        self.slots = CloneSlot.create_array(sum(sizes))
        self._progress = ReadProgress.create_array(len(self.teachers) + 1)  # Corrections are last.
        self._read_steps = np.asarray(self._progress)["read_steps"]
        self._logs: dict[int, TeacherLog] = {}
        self._ranking: list[int] | None = None
        self._group_slots: list[int] | None = None

    def get_state(self) -> Scoped:
        return Scoped(Scope.RUN, {"slots": self.slots, "progress": self._progress})

    def rank_slots(self) -> list[int]:
        """The used ones, in the order of their first trials: whole logs, most predictable first."""
        if self._ranking is None:
            slots = self.slots
            self._ranking = sorted(
                (index for index, slot in enumerate(slots) if slot.is_used),
                key=lambda i: (slots[i].groups != ALL_GROUPS, -slots[i].predictability),
            )
        return self._ranking

    def get_log(self, teacher: int) -> TeacherLog:
        """A dataset as it was last read, or an agent's latest steps, which keep changing."""
        info, buffer = self.teachers[teacher], self._context.demonstrations
        if info.is_agent:
            return TeacherLog(buffer, teacher, info, int(self._rings["steps_written"][teacher]))
        if teacher not in self._logs:
            self._logs[teacher] = TeacherLog(buffer, teacher, info, int(self._read_steps[teacher]))
        return self._logs[teacher]

    def read_teachers(self, only_unread_datasets: bool = False) -> bool:
        """Clones the teachers that are due. Returns whether there were any."""
        has_read = False
        written_steps, read_steps = self._rings["steps_written"].tolist(), self._read_steps.tolist()
        for teacher, info in enumerate(self.teachers):
            step_count, schedule = written_steps[teacher], _DATASET_SCHEDULE
            if step_count <= read_steps[teacher]:
                continue
            if only_unread_datasets and (info.is_agent or read_steps[teacher]):
                continue
            if self._is_due(teacher, step_count, _AGENT_SCHEDULE if info.is_agent else schedule):
                self._read_teacher(teacher, step_count)
                has_read = True
        return has_read

    def _is_due(self, source: int, step_count: int, schedule: tuple[float, float]) -> bool:
        progress, (growth, steps_per_update) = self._progress[source], schedule
        elapsed_steps = self._counters.step_count - progress.agent_step
        has_grown = step_count >= growth * progress.read_steps
        return has_grown or elapsed_steps >= steps_per_update * progress.update_count

    def _read_teacher(self, teacher: int, step_count: int) -> None:
        counters, progress = self._counters, self._progress[teacher]
        counters.watched_steps += step_count - progress.read_steps
        self.remove_teacher(teacher)
        progress.read_steps, progress.agent_step = step_count, counters.step_count
        log = self.get_log(teacher)
        counters.max_demonstration_length = max(counters.max_demonstration_length, *log.lengths)
        group_count = len(log.group_names)
        selections = [ALL_GROUPS, *(1 << group for group in range(group_count) if group_count > 1)]
        progress.update_count = sum(
            self._train(slot, teacher, groups, log.get_examples(groups))
            for slot, groups in zip(self._teacher_slots[teacher], selections, strict=False)
        )

    def remove_teacher(self, teacher: int) -> None:
        """Drops its clones. It is read again from its start."""
        for index in self.rank_slots():
            if self.slots[index].teacher == teacher:
                self._replace_clone(index, None)
                self.slots[index].is_used = False
        self._read_steps[teacher], self._ranking, self._group_slots = 0, None, None
        self._logs.pop(teacher, None)

    def has_read_beyond(self, teacher: int, position: int) -> bool:
        return bool(self._read_steps[teacher] > position)

    def has_new_corrections(self) -> bool:
        count = int(self._corrections.rows_written[0])
        return count > self._read_steps[-1] and self._is_due(-1, count, _CORRECTION_SCHEDULE)

    def read_corrections(self, best_slot: int | None) -> None:
        """Clones them, together with as many of the steps that `best_slot` was trained on."""
        buffer, progress = self._corrections, self._progress[-1]
        progress.read_steps, progress.agent_step = buffer.rows_written[0], self._counters.step_count
        examples = CloningDataset(buffer.observations, buffer.actions, np.arange(buffer.get_size()))
        if best_slot is not None:
            best = self.slots[best_slot]
            examples = examples.join(self.get_log(best.teacher).get_examples(best.groups))
        progress.update_count = self._train(CORRECTION_SLOT, NO_TEACHER, ALL_GROUPS, examples)

    def list_group_slots(self) -> list[int]:
        """Those of one inferred group each, the one with the most steps first."""
        if self._group_slots is None:
            self._group_slots = self._rank_group_slots()
        return self._group_slots

    def _rank_group_slots(self) -> list[int]:
        step_counts = {}
        for teacher, slots in enumerate(self._teacher_slots):
            used = [index for index in slots if self.slots[index].is_used]
            if used and self.teachers[teacher].group_by == "auto":
                log = self.get_log(teacher)
                for index in used:
                    if index != slots[0] or len(log.group_names) == 1:
                        step_counts[index] = log.count_steps(int(self.slots[index].groups))
        return sorted(step_counts, key=lambda index: -step_counts[index])

    def has_tercile_clones(self) -> bool:
        return bool(self.slots[self._tercile_slots[0]].is_used)

    def add_tercile_clones(self, index: int) -> None:
        """Of a slot's group. They replace those of another group.

        Operators who share a group may still differ in outcome. Without rewards, an episode's
        length is all that shows of it, and trials say whether short or long is better.
        """
        teacher, log = self.slots[index].teacher, self.get_log(self.slots[index].teacher)
        terciles = log.list_terciles(int(self.slots[index].groups))
        for each, groups in zip(self._tercile_slots, terciles[::2], strict=False):
            slot = self.slots[each]
            if not slot.is_used or (slot.teacher, slot.groups) != (teacher, groups):
                self._train(each, teacher, groups, log.get_examples(groups))

    def has_extra_slot(self) -> bool:
        return not set(self.extra_slots) <= set(self.rank_slots())

    def add_extra_clone(self, best_slot: int) -> bool:
        """Of the same steps with a new seed or, first, of those and the most similar group."""
        unused = [index for index in self.extra_slots if not self.slots[index].is_used]
        best = self.slots[best_slot]
        if not len((log := self.get_log(best.teacher)).lengths):  # Its dataset was deleted.
            return False
        wider = log.add_nearest_group(best.groups)
        is_cloned = any(
            (self.slots[index].teacher, self.slots[index].groups) == (best.teacher, wider)
            for index in self.rank_slots()
        )
        groups = best.groups if is_cloned else wider
        self._train(unused[0], best.teacher, groups, log.get_examples(groups))
        return True

    def _train(self, index: int, teacher: int, groups: int, examples: CloningDataset) -> int:
        """Returns the update count. A clone of random actions is not worth a trial."""
        context, slot, is_extra = self._context, self.slots[index], index in self.extra_slots
        if not len(examples.rows):
            return 0
        entropy = [context.seed, index, int(self._counters.step_count)]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        trained = train_clone(self._settings, context.spaces, examples, seed, not is_extra)
        if is_extra or index in self._tercile_slots or not trained.is_random:
            slot.is_used, slot.teacher, slot.groups = True, teacher, groups
            slot.is_linear, slot.predictability = trained.is_linear, trained.predictability
            self._ranking = self._group_slots = None
            self._replace_clone(index, trained.clone.policy)
        return trained.update_count
