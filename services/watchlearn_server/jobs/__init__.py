"""The kinds of job. To add one, write its `Plan` and list it here; its models are in the client."""

import importlib.metadata
import json
import platform
import traceback
from collections.abc import Mapping, Sequence

from watchlearn.errors import Error
from watchlearn.models.results import Result
from watchlearn.models.specs import Spec
from watchlearn_server.jobs.bandit import BanditPlan
from watchlearn_server.jobs.bandit_fit import BanditFitPlan
from watchlearn_server.jobs.bandit_participants import ParticipantsPlan
from watchlearn_server.jobs.base import Inputs, Plan, ResourceLoader
from watchlearn_server.jobs.evaluate import EvaluatePlan
from watchlearn_server.jobs.search import SearchPlan
from watchlearn_server.jobs.train import TrainPlan

KINDS: dict[str, type[Plan]] = {
    "train": TrainPlan,
    "search": SearchPlan,
    "evaluate": EvaluatePlan,
    "bandit": BanditPlan,
    "bandit-fit": BanditFitPlan,
}


def _get_plan_class(spec: Spec) -> type[Plan]:
    return ParticipantsPlan if spec.kind == "bandit" and spec.participants else KINDS[spec.kind]


def resolve(spec: Spec, loader: ResourceLoader) -> tuple[Spec, dict[str, bytes]]:
    inputs = Inputs(loader)
    inputs["submitted spec"] = json.dumps(spec.to_wire()).encode()
    return _get_plan_class(spec).resolve(spec, inputs), dict(inputs)


def create_plan(spec: Spec, inputs: Mapping[str, bytes]) -> Plan:
    plan = _get_plan_class(spec)(spec, inputs)
    plan.submitted_spec = inputs.get("submitted spec")
    return plan


def build_result(job: str, plan: Plan, outputs: Sequence[bytes]) -> Result:
    result = plan.summarize(outputs)
    result.job = job
    result.submitted_spec = json.loads(plan.submitted_spec) if plan.submitted_spec else None
    result.versions = {
        "python": platform.python_version(),
        "machine": platform.machine(),
        **{
            name: importlib.metadata.version(name)
            for name in ("watchlearn", "numpy", "numba", "scipy", "gymnasium", "torch")
        },
    }
    return result


def format_failure(error: BaseException) -> str:
    """Our own errors explain themselves. Any other, an environment's say, needs its traceback."""
    return str(error) if isinstance(error, Error) else "".join(traceback.format_exception(error))
