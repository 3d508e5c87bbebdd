"""The formatted tables of bandit fits and of simulated participants."""

from collections.abc import Sequence

from watchlearn.models.bandit_fits import (
    GroupFit,
    ModelSelection,
    ModelSupport,
    Parameters,
    ParticipantFit,
    TableReading,
    is_social,
)
from watchlearn.models.bandit_recovery import Recovery, SimulatedParticipant
from watchlearn.models.bandits import RANDOM_MODEL, BanditFitSpec
from watchlearn.models.job_result import Table
from watchlearn.models.statistics import format_number

MAX_R_HAT = 1.1
MIN_SHOWN_FREQUENCY = 0.05


def _format_rate(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _format_parameters(fit: Parameters) -> str:
    return ", ".join(
        f"{name} {round(value, 3) + 0.0:.3g}{'?' * (name in fit.unidentified)}"
        for name, value in fit.parameters.items()
    )


def format_reading(spec: BanditFitSpec, reading: TableReading | None) -> Table:
    rows = [[role, " + ".join(names)] for role, names in spec.columns.items() if names]
    rows.append(["(the arms)", ", ".join(reading.arms if reading else spec.codes.arms)])
    if reading:
        centre, scale = map(format_number, (reading.reward_centre, reading.reward_scale))
        rows.append(["(the rewards)", f"centred on {centre}, and divided by {scale}"])
        if reading.unused_columns:
            rows.append(["(not used)", ", ".join(reading.unused_columns)])
    return Table("How the table was read", ["Role", "Column"], rows)


def format_participants(participants: Sequence[ParticipantFit]) -> Table:
    rows = [
        [p.participant, str(fit.trials), str(p.missed), p.best, _format_parameters(fit)]
        + [
            f"{_format_rate(observed)} / {_format_rate(simulated)}"
            for (_, observed), (_, simulated) in zip(p.observed, fit.simulated, strict=True)
        ]
        for p in participants
        for fit in [p.models[p.best]]
    ]
    return Table(
        "Each participant (? marks an unidentified parameter; rates are observed / simulated)",
        [
            "Participant",
            "Choices",
            "Missed",
            "Best model",
            "Parameters",
            "Reward",
            "Switch",
            "Copy",
        ],
        rows,
    )


def format_group(group: Sequence[GroupFit]) -> list[Table]:
    comparison = [
        [
            g.model,
            *map(format_number, (g.bic, g.aic, g.held_out_log_likelihood)),
            str(g.best_for),
            str(g.bic_behind),
        ]
        for g in group
    ]
    title = "Over the group, with 95% intervals"
    if group[0].model == RANDOM_MODEL:
        title += ". None beats chance: is the arm column the option, and not its screen position?"
    parameters = [
        [g.model, name, str(mean), str(g.unidentified.get(name, "-")), _format_population(g, name)]
        for g in group
        for name, mean in g.parameters.items()
    ]
    return [
        Table(
            title,
            ["Model", "BIC", "AIC", "Held-out log-likelihood", "Best for", "BIC behind, each"],
            comparison,
        ),
        Table(
            "Parameters, with 95% intervals",
            ["Model", "Parameter", "Mean of identified fits", "Unidentified", "Hierarchical"],
            parameters,
        ),
    ]


def _format_population(group: GroupFit, parameter: str) -> str:
    if not (estimate := group.population.get(parameter)):
        return "-"
    warning = f" (not converged: R-hat {estimate.r_hat:.2f})" * (estimate.r_hat > MAX_R_HAT)
    return f"{estimate.median}{warning}"


def format_conditions(group: Sequence[GroupFit]) -> list[Table]:
    """Show every parameter of the best model, and the social weight of every model."""

    def is_shown(fit: GroupFit, parameter: str) -> bool:
        return fit is group[0] or (parameter == "social_weight" and is_social(fit.model))

    means = [
        [g.model, parameter, condition, str(estimates[parameter])]
        for g in group
        for parameter in g.parameters
        for condition, estimates in g.condition_parameters.items()
        if is_shown(g, parameter) and parameter in estimates
    ]
    contrasts = [
        [
            g.model,
            c.parameter,
            f"{c.a} - {c.b}",
            str(c.difference),
            f"{c.participant_count} {'paired' if c.is_paired else 'unpaired'}",
            format_number(c.p_adjusted),
        ]
        for g in group
        for c in g.contrasts
        if is_shown(g, c.parameter)
    ]
    return [
        Table("By condition", ["Model", "Parameter", "Condition", "Mean"], means),
        Table(
            "Contrasts between conditions",
            ["Model", "Parameter", "Conditions", "Difference", "Participants", "Adjusted p"],
            contrasts,
        ),
    ]


def _format_support(support: ModelSupport) -> str:
    return f"{support.frequency:.2f}, {support.exceedance:.3f}, {support.protected_exceedance:.3f}"


def format_selection(selections: Sequence[ModelSelection]) -> list[Table]:
    by_condition: dict[str | None, dict[str, ModelSelection]] = {}
    for selection in selections:
        by_condition.setdefault(selection.condition, {})[selection.criterion] = selection
    tables = []
    for field, heading, scope in [
        ("nested", "Model", "among the best model's social rules"),
        ("models", "Model", "among all models"),
        ("social_rules", "Social rule", "of the social rule, summed over all models"),
    ]:
        rows = []
        for condition, by_criterion in by_condition.items():
            aic, bic = (getattr(by_criterion[criterion], field) for criterion in ("aic", "bic"))
            rows += [
                [condition or "(all)", name, _format_support(aic[name]), _format_support(bic[name])]
                for name in sorted(aic, key=lambda name: -aic[name].frequency)
                if max(aic[name].frequency, bic[name].frequency) >= MIN_SHOWN_FREQUENCY
            ]
        title = (
            f"Random-effects selection {scope}: "
            "frequency, exceedance probability, protected exceedance probability"
        )
        tables.append(Table(title, ["Condition", heading, "By AIC", "By BIC"], rows))
    return tables


def format_simulation(
    participants: Sequence[SimulatedParticipant], recovery: Recovery | None
) -> list[Table]:
    by_model: dict[str, list[str]] = {}
    for participant in participants:
        by_model.setdefault(participant.model, []).append(participant.participant)
    choice_count = str(participants[0].trials["who"].count("self"))
    rows = [[model, f"{ids[0]} to {ids[-1]}", choice_count] for model, ids in by_model.items()]
    summary = Table("Simulated participants", ["Model", "Participants", "Choices each"], rows)
    return [summary, *(_format_recovery(recovery) if recovery else ())]


def _format_recovery(recovery: Recovery) -> list[Table]:
    first = next(iter(recovery.models.values()))
    numbers = {model: str(i) for i, model in enumerate(first.best_counts, start=1)}
    confusion = [
        [f"{numbers[model]}. {model}", *(str(count or "") for count in each.best_counts.values())]
        for model, each in recovery.models.items()
    ]
    parameters = [
        [
            model,
            name,
            _format_rate(p.r),
            *map(format_number, (p.median_error, p.median_absolute_error)),
            str(p.unidentified),
        ]
        for model, each in recovery.models.items()
        for name, p in each.parameters.items()
    ]
    power = [
        [model, *map(_format_rate, each.power.values())] for model, each in recovery.models.items()
    ]
    return [
        Table(
            "Model recovery: participants by their true model (rows) and lowest BIC (columns)",
            ["True model", *numbers.values()],
            confusion,
        ),
        Table(
            "Parameter recovery, under the true model",
            ["Model", "Parameter", "Rank r", "Median error", "Median |error|", "Unidentified"],
            parameters,
        ),
        Table(
            "Power: studies that give the true model a protected exceedance probability over 0.95",
            ["True model", *(f"N = {size}" for size in first.power)],
            power,
        ),
    ]
