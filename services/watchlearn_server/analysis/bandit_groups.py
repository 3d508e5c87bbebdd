"""Group statistics of a bandit fit: mean parameters, contrasts and model selection."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np
import scipy

from watchlearn.models.bandit_fits import (
    Contrast,
    Criterion,
    GroupFit,
    ModelSelection,
    ModelSupport,
    Parameters,
    ParticipantFit,
    is_social,
)
from watchlearn.models.bandits import NO_WATCHING
from watchlearn.models.statistics import Estimate
from watchlearn_server.analysis.model_selection import FloatArray, Selection, select_models
from watchlearn_server.analysis.statistics import compute_t_test_p, mean_estimate

type Bounds = Mapping[str, tuple[float, float]]  # Each parameter's lowest and highest value.
type Fits = Mapping[int, Parameters]  # By participant index.

CONDITION_CRITERIA: tuple[Criterion, ...] = ("aic", "bic")
MAX_PAIRWISE_CONDITIONS = 10  # With more, each condition is compared with the first only.


def _get_identified_values(fits: Fits, name: str) -> dict[int, float]:
    return {
        participant: fit.parameters[name]
        for participant, fit in fits.items()
        if name in fit.parameters and name not in fit.unidentified
    }


def _estimate_means(fits: Fits, bounds: Bounds) -> dict[str, Estimate]:
    means = {}
    for name, (low, high) in bounds.items():
        if any(name in fit.parameters for fit in fits.values()):
            values = list(_get_identified_values(fits, name).values())
            means[name] = mean_estimate(values, low, high) if values else Estimate(value=None)
    return means


def _get_lapse_and_weight(fits: Fits, means: Mapping[str, Estimate]) -> tuple[Estimate, Estimate]:
    fixed_lapse = mean_estimate([fit.lapse for fit in fits.values()])
    return means.get("lapse", fixed_lapse), means.get("social_weight", Estimate(value=None))


def _compute_contrast(parameter: str, a: str, b: str, fits: Mapping[str, Fits]) -> Contrast | None:
    """A paired t-test if any participant has both conditions, and otherwise Welch's."""
    first, second = (_get_identified_values(fits[name], parameter) for name in (a, b))
    is_paired, p = bool(fits[a].keys() & fits[b].keys()), None
    if is_paired:
        differences = np.array([first[i] - second[i] for i in first if i in second])
        if not (count := len(differences)):
            return None
        difference = mean_estimate(differences)
        p = compute_t_test_p(differences[:, None])[0] if count > 1 else None
    elif first and second:
        samples = np.array(list(first.values())), np.array(list(second.values()))
        count = len(first) + len(second)
        difference = Estimate(value=samples[0].mean() - samples[1].mean())
        if min(map(len, samples)) > 1 and max(map(np.std, samples)) > 1e-9:
            test = scipy.stats.ttest_ind(*samples, equal_var=False)
            difference.low, difference.high = map(float, test.confidence_interval())
            p = test.pvalue
    else:
        return None
    return Contrast(
        parameter=parameter,
        a=a,
        b=b,
        difference=difference,
        is_paired=is_paired,
        participant_count=count,
        p=p,
    )


def _list_contrasts(fits: Mapping[str, Fits], bounds: Bounds) -> Iterator[Contrast]:
    for parameter in bounds:
        names = [name for name in fits if _get_identified_values(fits[name], parameter)]
        pairs = (
            list(itertools.combinations(names, 2))
            if len(names) <= MAX_PAIRWISE_CONDITIONS
            else [(names[0], name) for name in names[1:]]
        )
        contrasts = [c for a, b in pairs if (c := _compute_contrast(parameter, a, b, fits))]
        if tested := [contrast for contrast in contrasts if contrast.p is not None]:
            adjusted = scipy.stats.false_discovery_control([contrast.p for contrast in tested])
            for contrast, p in zip(tested, np.atleast_1d(adjusted).tolist(), strict=True):
                contrast.p_adjusted = p
        yield from contrasts


def _sum_optional(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(filter(None, values))


def summarise_group(
    participants: Sequence[ParticipantFit], bounds: Mapping[str, Bounds], conditions: Sequence[str]
) -> list[GroupFit]:
    """Return a summary of each model in `bounds`, with the lowest summed BIC first."""
    bics = {model: np.array([p.models[model].bic for p in participants]) for model in bounds}
    ranked, group = sorted(bics, key=lambda model: bics[model].sum()), []
    for model in ranked:
        fits = dict(enumerate(participant.models[model] for participant in participants))
        by_condition = {
            name: selected
            for name in conditions
            if (
                selected := {i: f.conditions[name] for i, f in fits.items() if name in f.conditions}
            )
        }
        means = _estimate_means(fits, bounds[model])
        condition_means = {n: _estimate_means(f, bounds[model]) for n, f in by_condition.items()}
        lapse, social_weight = _get_lapse_and_weight(fits, means)
        group.append(
            GroupFit(
                model=model,
                bic=bics[model].sum(),
                aic=_sum_optional([fit.aic for fit in fits.values()]),
                held_out_log_likelihood=_sum_optional(
                    [fit.held_out_log_likelihood for fit in fits.values()]
                ),
                best_for=sum(participant.best == model for participant in participants),
                bic_behind=mean_estimate(bics[model] - bics[ranked[0]]),
                lapse=lapse,
                social_weight=social_weight,
                conditions={
                    name: _get_lapse_and_weight(by_condition[name], each)
                    for name, each in condition_means.items()
                },
                parameters=means,
                unidentified={n: sum(n in f.unidentified for f in fits.values()) for n in means},
                condition_parameters=condition_means,
                contrasts=list(_list_contrasts(by_condition, bounds[model])),
            )
        )
    return group


def _compute_support(names: Sequence[str], selection: Selection) -> dict[str, ModelSupport]:
    return {
        name: ModelSupport(
            frequency=frequency, exceedance=exceedance, protected_exceedance=protected
        )
        for name, frequency, exceedance, protected in zip(
            names, *selection.compute_support(), strict=True
        )
    }


def _select(
    condition: str | None,
    criterion: Criterion,
    models: Sequence[str],
    nested_models: Sequence[str],
    log_evidence: FloatArray,
) -> ModelSelection:
    selection = select_models(log_evidence)
    rule_counts: dict[str, float] = defaultdict(float)  # Dirichlet counts add over a family.
    for model, count in zip(models, selection.counts, strict=True):
        rule_counts[model.split()[-1] if is_social(model) else NO_WATCHING] += count
    by_rule = selection._replace(counts=np.array(list(rule_counts.values())))
    nested = {}
    if len(nested_models) > 1:
        columns = [models.index(model) for model in nested_models]
        nested = _compute_support(nested_models, select_models(log_evidence[:, columns]))
    return ModelSelection(
        condition=condition,
        criterion=criterion,
        models=_compute_support(models, selection),
        social_rules=_compute_support(list(rule_counts), by_rule) if len(rule_counts) > 1 else {},
        nested=nested,
    )


def list_selections(
    participants: Sequence[ParticipantFit], nested_models: Sequence[str], conditions: Sequence[str]
) -> Iterator[ModelSelection]:
    """Select among the models on all trials by each criterion, and in each condition."""
    models = list(participants[0].models)
    scores = np.array(
        [
            [(f.aic, f.bic, f.held_out_log_likelihood) for f in p.models.values()]
            for p in participants
        ]
    ) * [-0.5, -0.5, 1]
    for index, criterion in enumerate(get_args(Criterion)):
        yield _select(None, criterion, models, nested_models, scores[..., index])
    for name in conditions:
        if included := [p for p in participants if name in p.models[models[0]].conditions]:
            fits = [[fit.conditions[name] for fit in p.models.values()] for p in included]
            for criterion in CONDITION_CRITERIA:
                scores = np.array([[getattr(fit, criterion) for fit in row] for row in fits])
                yield _select(name, criterion, models, nested_models, -scores / 2)
