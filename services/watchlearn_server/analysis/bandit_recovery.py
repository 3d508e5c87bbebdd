"""Model recovery, parameter recovery and power, from fits to simulated participants."""

from collections.abc import Sequence

import numpy as np
import scipy

from watchlearn.models.bandit_recovery import (
    ModelRecovery,
    ParameterRecovery,
    Recovery,
    SimulatedParticipant,
)
from watchlearn_server.analysis.model_selection import FloatArray, select_models

SAMPLE_SIZES = (5, 10, 20, 40, 80)
STUDY_COUNT = 200
MIN_PROTECTED_EXCEEDANCE = 0.95


def _recover_parameter(
    participants: Sequence[SimulatedParticipant], name: str
) -> ParameterRecovery:
    fits = [participant.fits[participant.model] for participant in participants]
    true_values = np.array([participant.parameters[name] for participant in participants])
    fitted_values = np.array([fit.parameters[name] for fit in fits])
    is_constant = min(np.ptp(true_values), np.ptp(fitted_values)) == 0
    return ParameterRecovery(
        r=None if is_constant else scipy.stats.spearmanr(true_values, fitted_values).statistic,
        median_error=np.median(fitted_values - true_values),
        median_absolute_error=np.median(abs(fitted_values - true_values)),
        unidentified=sum(name in fit.unidentified for fit in fits),
    )


def _estimate_power(bics: FloatArray, model_index: int, sample_size: int) -> float:
    """Each study is a bootstrap sample of the simulated participants."""
    studies = np.random.default_rng(0).integers(len(bics), size=(STUDY_COUNT, sample_size))
    _, _, protected = select_models(-bics[studies] / 2).compute_support()
    return float(np.mean(protected[:, model_index] > MIN_PROTECTED_EXCEEDANCE))


def summarise_recovery(participants: Sequence[SimulatedParticipant]) -> Recovery:
    models, recovery = list(participants[0].fits), Recovery(models={})
    for index, model in enumerate(models):
        generated = [participant for participant in participants if participant.model == model]
        bics = np.array([[fit.bic for fit in p.fits.values()] for p in generated])
        best_counts = np.bincount(bics.argmin(axis=1), minlength=len(models)).tolist()
        recovery.models[model] = ModelRecovery(
            best_counts=dict(zip(models, best_counts, strict=True)),
            parameters={n: _recover_parameter(generated, n) for n in generated[0].parameters},
            power={size: _estimate_power(bics, index, size) for size in SAMPLE_SIZES},
        )
    return recovery
