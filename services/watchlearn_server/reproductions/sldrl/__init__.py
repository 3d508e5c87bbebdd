"""Erbas and Gulen, Electronics 15(13):2940, 2026. docs/sldrl-paper.md lists our interpretations."""

from pathlib import Path
from typing import Any, NamedTuple

from watchlearn.models.agents import ALGORITHMS
from watchlearn.models.results import TrainResult
from watchlearn.models.specs import Spec
from watchlearn.spec_files import load_spec
from watchlearn_server.analysis.report import write_files
from watchlearn_server.reproductions.sldrl import overview
from watchlearn_server.reproductions.sldrl.claims import CART_POLE_EXPERIMENTS, CLAIMS
from watchlearn_server.reproductions.verdicts import ClaimResult, ReproductionResult, Runner

EXPERIMENTS = [
    *("compass", "expert", "experienced", "peer", "cartpole"),
    *("length", "memory", "threshold", "ablation", "noise", "overhead"),
]
QUICK_SEEDS = 6
MAIN_INTERPRETATION_ONLY_AGENT = "sldrl-1-step"


class Interpretation(NamedTuple):
    """An alternative interpretation of the paper: overrides for each agent with those settings."""

    name: str
    on_cart_pole: bool
    settings: dict[str, Any]


ALTERNATIVE_INTERPRETATIONS = {
    "watch-1": Interpretation("Watching costs 1 step", False, {"watch_steps": 1}),
    "enact-learned": Interpretation("Q(enact) is learned", False, {"learn_enact": True}),
    "decay": Interpretation(
        "Epsilon falls from 1 to 0.01", False, {"epsilon_start": 1, "epsilon_end": 0.01}
    ),
    "preload": Interpretation("The memory starts full", True, {"preload": True}),
    "enact-fixed": Interpretation("Q(enact) is never learned", True, {"learn_enact": False}),
    "gamma": Interpretation("Gamma is 0.9", True, {"gamma": 0.9}),
}


def load_experiment_spec(
    experiment: str, quick: bool = False, interpretation: Interpretation | None = None
) -> Spec:
    spec = load_spec(Path(__file__).parent / "specs" / f"{experiment}.yaml").to_wire()
    if quick:
        spec["seeds"] = QUICK_SEEDS
    if interpretation:
        spec["name"] += f", exploratory: {interpretation.name}"
        spec["agents"].pop(MAIN_INTERPRETATION_ONLY_AGENT, None)
        for agent in spec["agents"].values():
            fields = ALGORITHMS[agent["algorithm"]].model_fields
            agent |= {
                name: value for name, value in interpretation.settings.items() if name in fields
            }
    return load_spec(spec)


def reproduce(run_job: Runner, output_directory: Path, quick: bool) -> ReproductionResult:
    cache: dict[str, dict[str, TrainResult]] = {}

    def run_experiments(experiments: list[str], key: str = "") -> dict[str, TrainResult]:
        cached_results = cache.setdefault(key, {})
        for name in (name for name in experiments if name not in cached_results):
            job_directory = (
                output_directory / "exploratory" / f"{name}-{key}"
                if key
                else output_directory / name
            )
            spec = load_experiment_spec(name, quick, ALTERNATIVE_INTERPRETATIONS.get(key))
            result = run_job(spec, job_directory, not key)
            assert isinstance(result, TrainResult)
            cached_results[name] = result
        return cached_results

    main_results, claims = run_experiments(EXPERIMENTS), []
    for claim in CLAIMS:
        outcome, experiments = claim.judge(main_results), list(claim.effect.experiments)
        claim_result = ClaimResult(
            **dict(outcome), section=claim.section, claim=claim.text, unit=claim.effect.unit
        )
        for key, interpretation in ALTERNATIVE_INTERPRETATIONS.items():
            applies = interpretation.on_cart_pole == (experiments[0] in CART_POLE_EXPERIMENTS)
            if applies and outcome.verdict != "holds" and not quick:
                claim_result.exploratory[interpretation.name] = claim.judge(
                    run_experiments(experiments, key)
                )
        claims.append(claim_result)
    reproduction = ReproductionResult(
        paper="sldrl", quick=quick, claims=claims, means=overview.build_tables(main_results)
    )
    write_files(overview.build_report(reproduction, main_results), output_directory)
    return reproduction
