"""The CSV files of the reports of `bandit` and `bandit-fit` jobs, as rows."""

from typing import Any

from watchlearn.models.bandit_results import BanditFitResult, BanditResult
from watchlearn.models.statistics import Estimate

type Tables = dict[str, list[dict[str, Any]]]


def _flatten(prefix: str, estimate: Estimate | None) -> dict[str, float | None]:
    value, low, high = (estimate.value, estimate.low, estimate.high) if estimate else [None] * 3
    return {prefix: value, f"{prefix}_low": low, f"{prefix}_high": high}


def list_simulation_data(result: BanditResult) -> Tables:
    recovery = result.recovery.models if result.recovery else {}
    return {
        "trials": result.rows(),
        "participants": [participant.to_row() for participant in result.participants],
        "power": [
            {"model": model, "participants": sample_size, "power": power}
            for model, each in recovery.items()
            for sample_size, power in each.power.items()
        ],
    }


def list_fit_data(result: BanditFitResult) -> Tables:
    fits = [
        ({"participant": participant.participant, "model": model}, fit)
        for participant in result.participants
        for model, fit in participant.models.items()
    ]
    return {
        "fits": result.rows(),
        "conditions": [
            keys | {"condition": condition} | each.to_row()
            for keys, fit in fits
            for condition, each in fit.conditions.items()
        ],
        "hierarchical": [
            keys | {"parameter": name} | _flatten("median", estimate)
            for keys, fit in fits
            for name, estimate in fit.hierarchical.items()
        ],
        "parameters": [
            {"model": group.model, "parameter": name}
            | _flatten("mean", mean)
            | {"unidentified": group.unidentified.get(name)}
            | _flatten("population_median", population.median if population else None)
            | _flatten("population_deviation", population.deviation if population else None)
            | {"r_hat": population.r_hat if population else None}
            for group in result.group
            for name, mean in group.parameters.items()
            for population in [group.population.get(name)]
        ],
        "contrasts": [
            {"model": group.model}
            | contrast.model_dump(exclude={"difference"})
            | _flatten("difference", contrast.difference)
            for group in result.group
            for contrast in group.contrasts
        ],
        "selection": [
            {"condition": each.condition, "criterion": each.criterion, "level": level, "name": name}
            | support.model_dump()
            for each in result.selection
            for level, supports in [
                ("model", each.models),
                ("social rule", each.social_rules),
                ("nested", each.nested),
            ]
            for name, support in supports.items()
        ],
        "trialwise": result.trial_rows(),
    }
