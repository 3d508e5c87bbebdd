"""The mapping of a trial table's columns to roles, by their names."""

import re
from collections.abc import Mapping, Sequence

from watchlearn.errors import InvalidInput
from watchlearn.models.bandits import ROLES, Role
from watchlearn.models.base import format_suggestion
from watchlearn_server.sheets import normalize_key

REQUIRED_ROLES: tuple[Role, ...] = ("participant", "arm", "reward")
_NUMBER = "(id|no|nr|num|number|idx|index|n)?"
_PARTNER = r"(partner|other|others|demonstrator|demo|dem|teacher|peer|confederate|observed|social)"
_OPTION = "(arm|option|bandit|deck|stimulus|stim|image|symbol|shape|picture)"
_OWN = "(own|self|my|subject|participant|player)?"
LOSS_PATTERN = re.compile("loss(es)?|punishment|penalty")
# Patterns for names without case or punctuation. A later one is used only if no earlier one
# matches, and a role's own name precedes them all.
_PATTERNS: dict[Role, list[str]] = {
    "participant": [
        f"(participant|subject|subj|sub|ppt|worker|user){_NUMBER}|pid|sid|expid|prolific(p)?id",
        f"(animal|mouse|rat|monkey){_NUMBER}",
        "id",
    ],
    "bandit": [
        "banditid|state|zone|context|problem",
        f"(stimulus|stim|option)?pair{_NUMBER}|cue",
    ],
    "who": [
        "whochose|chooser|actor|agent|player|role",
        "is(demo|demonstration|demonstrator|observed|observation|self|own|other)(trial)?",
    ],
    "arm": [
        f"choice|action|response|(chosen|selected){_OPTION}|{_OPTION}(chosen|selected)",
        f"{_OWN}(choice|action|arm)|chosen|resp|deck|keypressed",
    ],
    "reward": [
        "outcome|out|payoff",
        f"{_OWN}(rewards?|outcome|payoff)|rew|rewarded|feedback|points|gain|wins?",
    ],
    "loss": [LOSS_PATTERN.pattern],
    "trial": [f"trial{_NUMBER}", "trials|trial(in|within)(block|game|round|run)"],
    "sitting": [f"session{_NUMBER}"],
    "demonstrator": ["teacher"],
    "condition": ["cond"],
    "forced": ["(is)?(forced|instructed)(choice|trial)?"],
    "partner_arm": [
        rf"{_PARTNER}\d*s?(choice|action|arm|response)\d*|(choice|action|arm){_PARTNER}\d*"
    ],
    "partner_reward": [
        rf"{_PARTNER}\d*s?(reward|outcome|payoff)\d*|(reward|outcome|payoff){_PARTNER}\d*"
    ],
    "arm_count": ["(n|num)arms"],
}
_MULTIPLE_ROLES = ("partner_arm", "partner_reward")  # These have a column for each partner.
_GAIN_NAMES = ("gain", "win", "wins")  # Only such a reward excludes the losses.
BLOCK_PATTERN = re.compile(f"block{_NUMBER}")
WEAK_BLOCK_PATTERN = re.compile(f"(game|round|run|episode){_NUMBER}")
# Names that get no role, but may mark another bandit or another participant.
STIMULUS_PATTERN = re.compile(
    f"((trial|stimulus|stim)?type|(stimulus|stim|image|symbol|shape|picture)(set|seq)?){_NUMBER}"
)
STAGE_PATTERN = re.compile(f"(task|day|date|visit|phase|stage|part|set|level){_NUMBER}")
GROUP_PATTERN = re.compile(f"(group|experiment|exp|study|cohort|site|sample){_NUMBER}")


def format_option(role: Role) -> str:
    return f"--{role.replace('_', '-')}"


def match_columns(
    header: Sequence[str], explicit_columns: Mapping[Role, list[str]], ignored: Sequence[str]
) -> dict[Role, list[int]]:
    """Return each role's candidate column indices."""
    names = [normalize_key(name) for name in header]
    taken = {
        normalize_key(name) for columns in (*explicit_columns.values(), ignored) for name in columns
    }
    matches: dict[Role, list[int]] = {}
    for role in ROLES:
        if role in explicit_columns:
            expected_names = filter(None, map(normalize_key, explicit_columns[role]))
            matches[role] = [
                i for each in expected_names for i, name in enumerate(names) if name == each
            ]
            continue
        candidates = (
            [i for i, name in enumerate(names) if name not in taken and re.fullmatch(pattern, name)]
            for pattern in (normalize_key(role), *_PATTERNS[role])
        )
        matches[role] = next(filter(None, candidates), [])
    if "loss" not in explicit_columns and not any(
        names[i] in _GAIN_NAMES for i in matches["reward"]
    ):
        matches["loss"] = []
    return matches


def resolve_columns(
    header: Sequence[str], explicit_columns: Mapping[Role, list[str]], ignored: Sequence[str]
) -> dict[Role, list[int]]:
    """Return the column indices of each role that has any, or raise what the user must decide."""
    names = [name for name in header if name]
    fields = {f"columns.{role}": columns for role, columns in explicit_columns.items()}
    for field, expected_names in {**fields, "ignore": ignored}.items():
        for name in expected_names:
            if normalize_key(name) not in map(normalize_key, names):
                hint = format_suggestion(name, names)
                raise InvalidInput.at(field, f"no column is named {name!r}; {hint}")
    matches = match_columns(header, explicit_columns, ignored)
    for role, indices in matches.items():
        is_multiple = role in _MULTIPLE_ROLES and role not in explicit_columns
        if not is_multiple and len(indices) > len(explicit_columns.get(role, [role])):
            options = " and ".join(repr(header[i]) for i in indices)
            raise InvalidInput.at(
                f"columns.{role}", f"it could be {options}; name one with {format_option(role)}"
            )
    if missing := [role for role in REQUIRED_ROLES if not matches[role]]:
        proposed = " ".join(
            f"{format_option(role)} {header[indices[0]]}"
            for role, indices in matches.items()
            if indices
        )
        raise InvalidInput.at(
            "columns",
            f"name the column for {', '.join(map(format_option, missing))}. "
            f"The header has {', '.join(names)}. It suggests: {proposed or 'nothing'}",
        )
    if len(matches["partner_reward"]) not in (0, len(matches["partner_arm"])):
        raise InvalidInput.at(
            "columns.partner_reward",
            f"{header[matches['partner_reward'][0]]!r} needs a column of that partner's choices; "
            "name one with --partner-arm for each --partner-reward, or pass it to --ignore",
        )
    return {role: indices for role, indices in matches.items() if indices}
