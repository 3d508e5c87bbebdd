"""The commands for bandit models: `fit` and `recover`."""

from __future__ import annotations

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

import watchlearn
from watchlearn.cli.work import run_and_print
from watchlearn.errors import InvalidInput

_ROLE_HELP = {
    "participant": "",
    "arm": "what was chosen",
    "reward": "",
    "loss": "optional; subtracted from the reward",
    "bandit": "optional; what has its own payoffs",
    "who": "optional; who chose: the participant or a demonstrator",
    "trial": "optional; without it, the rows must be in order",
    "sitting": "optional; a bandit's label in another sitting is another bandit",
    "demonstrator": "optional; which one",
    "condition": "optional",
    "forced": "optional; marks the trials on which the arm was imposed",
    "partner-arm": "optional; a partner's choice on the participant's own row",
    "partner-reward": "optional; that partner's reward",
    "arm-count": "optional; the number of arms, chosen or not",
}
_CODE_HELP = {
    "own": "who: the participant",
    "other": "who: a demonstrator",
    "rewarded": "reward: a success",
    "arms": "arm: all there are",
    "missing": "arm or reward: none",
}


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _add_models_option(command: ArgumentParser) -> None:
    command.add_argument(
        "--models",
        type=_split_list,
        action="extend",
        metavar="A,B",
        help="such as 'rw softmax value-shaping'; default: a set that suits the task",
    )


def add_fit_options(fit: ArgumentParser) -> None:
    fit.add_argument("--sheet", help="of an xlsx workbook")
    _add_models_option(fit)
    fit.add_argument(
        "--trialwise",
        type=_split_list,
        action="extend",
        metavar="A,B",
        help="export these models' trial-wise values; default: the best model's",
    )
    fit.add_argument("--restarts", type=int, metavar="N", help="of each search; default: 5")
    fit.add_argument("--hierarchical", action=BooleanOptionalAction, help="default: on")
    columns = fit.add_argument_group(
        "columns (proposed from the header; repeat one to combine, or pass '' for none)"
    )
    for role, meaning in _ROLE_HELP.items():
        columns.add_argument(f"--{role}", action="append", metavar="COLUMN", help=meaning)
    columns.add_argument("--ignore", action="append", metavar="COLUMN", help="give it no role")
    codes = fit.add_argument_group("codes (where they are not plain; each takes a,b,c)")
    for code, meaning in _CODE_HELP.items():
        codes.add_argument(f"--{code}", type=_split_list, metavar="VALUE", help=meaning)
    codes.add_argument("--first", choices=["own", "other"], help="who chose first within a trial")
    codes.add_argument("--points", action="store_true", help="every reward is an amount")
    codes.add_argument(
        "--case-sensitive", action=BooleanOptionalAction, help="whether case separates participants"
    )


def add_recover_options(recover: ArgumentParser) -> None:
    _add_models_option(recover)
    recover.add_argument("--count", type=int, metavar="N", help="participants for each model")


def _get_given_options(arguments: Namespace, *names: str) -> dict[str, object]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def fit_trials(arguments: Namespace) -> None:
    from watchlearn.models.bandits import ROLES, Codes

    fields = "trials", "sheet", "ignore", "models", "trialwise", "restarts", "hierarchical"
    columns = {role: getattr(arguments, role) for role in ROLES}
    spec = {
        "kind": "bandit-fit",
        "columns": {role: list(filter(None, names)) for role, names in columns.items() if names},
        "codes": _get_given_options(arguments, *Codes.model_fields),
    }
    run_and_print(spec | _get_given_options(arguments, *fields), arguments)


def recover_models(arguments: Namespace) -> None:
    spec = watchlearn.load_spec(arguments.spec)
    if spec.kind != "bandit":
        raise InvalidInput.at("kind", f"`recover` needs a bandit spec, not a {spec.kind} spec")
    fields = spec.to_wire()
    options = _get_given_options(arguments, "models", "count")
    fields["participants"] = (fields.get("participants") or {}) | options | {"recover": True}
    run_and_print(fields, arguments)
