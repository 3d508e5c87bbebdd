"""A job's spec as it was submitted, for editing and running again.

The resolved spec does not serve for that: it has the top-level teachers, and the defaults derived
from `steps`, copied into each agent, where they override an edit.
"""

import contextlib

from fastapi import APIRouter, Response

from watchlearn.errors import NotFound
from watchlearn.models.bandits import BanditFitSpec
from watchlearn.models.specs import Spec
from watchlearn.yaml_text import dump_yaml
from watchlearn_server.gateway.context import Context, Service
from watchlearn_server.sheets import is_archive

RESOLVED_SPEC_COMMENT = (
    "# This job's spec was not kept as it was submitted, so every default is filled in here.\n"
    "# Each agent has its own `teachers` and settings: edit those, and not the top-level ones.\n"
)

router = APIRouter(prefix="/jobs", tags=["jobs"])


def save_submission(service: Context, job: str, spec: Spec, yaml_text: bytes | None = None) -> None:
    """`yaml_text` is the request's body if that was YAML, which keeps its comments."""
    trial_file = None
    if isinstance(spec, BanditFitSpec):
        with contextlib.suppress(NotFound):  # The upload was deleted after the job was queued.
            trial_file = spec.trials, service.store.load_trial_file(spec.trials)
    text = yaml_text or dump_yaml(spec.to_wire()).encode()
    service.store.submissions.save(job, text, trial_file)


@router.get("/{job}/spec", response_class=Response)
def get_submitted_spec(job: str, service: Service) -> Response:
    """The spec as it was submitted, in YAML."""
    text = service.store.submissions.get_spec_text(job)
    if text is None:
        resolved = service.store.jobs.get_spec(job).model_dump(mode="json")
        text = (RESOLVED_SPEC_COMMENT + dump_yaml(resolved)).encode()
    return Response(text, media_type="application/yaml")


def get_input_files(service: Context, job: str) -> dict[str, bytes]:
    """Return the files that a job's data download has besides its report: a fit's trials."""
    content = service.store.submissions.get_trial_file(job)
    if content is None:
        return {}
    return {f"input-trials.{'xlsx' if is_archive(content) else 'csv'}": content}
