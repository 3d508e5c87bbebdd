"""`bandit` jobs. Each shard trains one estimator, then simulates every solver with it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy  # Imports `scipy.stats`, which takes a second, lazily.
from pydantic import TypeAdapter

from watchlearn.errors import InvalidInput
from watchlearn.models.bandit_results import MEASURES, Agreement, BanditModel, BanditResult, Cell
from watchlearn.models.bandits import BanditSpec
from watchlearn.models.bandits import Estimator as EstimatorName
from watchlearn_server.analysis.statistics import mean_estimate
from watchlearn_server.bandits.estimators import Estimator, TrainingConfig
from watchlearn_server.bandits.experiment import Experiment, load_human_means
from watchlearn_server.jobs.base import Inputs, Output, Plan, Shard
from watchlearn_server.serialization.checkpoints import Pages

MAX_GAMES = 30_000_000  # Per estimator.
MAX_PAPER_INPUTS = 5000
_MODELS_ADAPTER = TypeAdapter(list[BanditModel])


class BanditShard(Shard):
    def __init__(self, spec: BanditSpec, estimator: str) -> None:
        self._spec = spec
        self._estimator = Estimator(
            estimator, TrainingConfig.from_design(spec.design, network=spec.network)
        )
        self._experiment = Experiment(spec, self._estimator)

    def run_in_chunks(self) -> Iterator[bool]:
        for stage, fractions in enumerate([self._estimator.prepare(), self._experiment.run()]):
            for fraction in fractions:
                self.progress = (stage + fraction) / 2
                yield False

    def get_output(self) -> Output:
        models: dict[str, BanditModel] = {
            solver: BanditModel(solver=solver, estimator=self._estimator.name, cells=[])
            for solver in self._spec.solvers
        }
        for (solver, block, teacher, game), chunks in self._experiment.measurements.items():
            means = {
                measure: mean_estimate(np.concatenate([c[measure] for c in chunks]))
                for measure in MEASURES
            }
            cell = {"block": block, "teacher": teacher, "game": game}
            intervals = {
                "intervals": {measure: (mean.low, mean.high) for measure, mean in means.items()}
            }
            values = {measure: mean.value for measure, mean in means.items()}
            models[solver].cells.append(Cell.model_validate(cell | values | intervals))
        return Output(_MODELS_ADAPTER.dump_json(list(models.values())))


class BanditPlan(Plan):
    releases_gil = True

    @staticmethod
    def resolve(spec: BanditSpec, inputs: Inputs) -> BanditSpec:
        design = spec.design
        supported: list[EstimatorName] = [
            "no-watching",
            "naive",
            "choice-only",
            "choice-reward",
            "true-counts",
        ]
        if not design.rewards_seen:
            supported.remove("choice-reward")
        for name in set(spec.estimators or ()) - set(supported):
            raise InvalidInput.at("estimators", f"{name} needs rewards, and this design hides them")
        network = spec.network or ("paper" if design.is_paper_design else "equivariant")
        if network == "paper" and design.arm_count * design.pulls > MAX_PAPER_INPUTS:
            raise InvalidInput.at(
                "network",
                f"paper allows {MAX_PAPER_INPUTS:,} arms times pulls at most; use equivariant",
            )
        game_count = sum(len(block) for block, _ in design.list_conditions()) * len(spec.solvers)
        if spec.runs * game_count > MAX_GAMES:
            raise InvalidInput.at("runs", f"this design allows {MAX_GAMES // game_count:,} at most")
        distinct: dict[str, Sequence[str]] = {
            "solvers": spec.solvers,
            "estimators": spec.estimators or supported,
        }
        changes = {field: list(dict.fromkeys(names)) for field, names in distinct.items()}
        return spec.model_copy(update={**changes, "network": network})

    def __init__(self, spec: BanditSpec, inputs: Mapping[str, bytes]) -> None:
        self._spec, self._estimators = spec, spec.estimators or []
        self.shards = len(self._estimators)

    def open(self, shard: int, checkpoint: Pages) -> Shard:
        return BanditShard(self._spec, self._estimators[shard])

    def summarize(self, outputs: Sequence[bytes]) -> BanditResult:
        by_estimator = [_MODELS_ADAPTER.validate_json(output) for output in outputs]
        models = [model for by_solver in zip(*by_estimator, strict=True) for model in by_solver]
        humans = load_human_means()
        for model in models if self._spec.design.is_paper_design else ():
            for measure in MEASURES:
                model_values = np.array([getattr(cell, measure) for cell in model.cells])
                human_values = np.array(
                    [humans[c.block, c.teacher, c.game][measure] for c in model.cells]
                )
                r, p = (
                    scipy.stats.pearsonr(model_values, human_values)
                    if np.ptp(model_values)
                    else (None, None)
                )
                model.humans[measure] = Agreement(
                    r=r, p=p, rmse=np.sqrt(np.mean((model_values - human_values) ** 2))
                )
        return BanditResult(spec=self._spec, models=models)
