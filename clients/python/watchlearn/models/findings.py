"""What a `trust` agent found in its teachers' steps, and which policy it deployed."""

from pydantic import BaseModel

from watchlearn.models.job_result import Table
from watchlearn.models.statistics import Estimate


class GroupFinding(BaseModel):
    """A set of one teacher's episodes that has a clone of its own."""

    teacher: str
    group: str
    episode_count: int
    step_count: int
    clone_return: Estimate
    """The mean return of its best clone's latest trials. Random actions get no clone."""
    trial_count: int
    is_deployed: bool
    keep: bool
    """Whether its clone is about as good as the best one, and better than random play."""
    episodes: list[str] = []
    """Their ids in the file, or else their numbers from 0. Empty for a union of groups."""


class Findings(BaseModel):
    deployed: str
    """The policy that is evaluated, saved and exported."""
    deployed_return: Estimate
    random_return: Estimate
    """Of the learner's first episodes."""
    groups: list[GroupFinding]


def create_findings_table(findings: Findings, subject: str) -> Table:
    header = ["Teacher", "Group", "Episodes", "Steps", "Clone's return", "Trials", "Verdict"]
    rows = [
        [
            group.teacher,
            group.group,
            f"{group.episode_count:,}",
            f"{group.step_count:,}",
            str(group.clone_return),
            f"{group.trial_count:,}",
            "deployed" if group.is_deployed else "keep" if group.keep else "-",
        ]
        for group in findings.groups
    ]
    title = f"{subject}: deployed {findings.deployed}, with return {findings.deployed_return}"
    return Table(title, header, rows)
