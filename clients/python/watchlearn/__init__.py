"""Agents that learn by doing and by watching others."""

import importlib
from typing import TYPE_CHECKING, Any

from watchlearn.errors import (
    Conflict,
    Error,
    Forbidden,
    InvalidInput,
    InvalidStep,
    JobCancelled,
    JobFailed,
    LimitExceeded,
    NotFound,
    Timeout,
    Unauthorized,
    Unavailable,
)

if TYPE_CHECKING:
    from watchlearn.callbacks import EvaluationEvent
    from watchlearn.client import Client
    from watchlearn.control import HOLD, ControlOptions
    from watchlearn.engine import resume, run, save_report
    from watchlearn.models.spaces import Box, Discrete
    from watchlearn.policy import Policy, load_policy
    from watchlearn.recording import record
    from watchlearn.spec_files import load_spec
    from watchlearn.tensorboard import save_tensorboard

__version__ = "0.1.0"
__all__ = [
    "HOLD",
    "Box",
    "Client",
    "Conflict",
    "ControlOptions",
    "Discrete",
    "Error",
    "EvaluationEvent",
    "Forbidden",
    "InvalidInput",
    "InvalidStep",
    "JobCancelled",
    "JobFailed",
    "LimitExceeded",
    "NotFound",
    "Policy",
    "Timeout",
    "Unauthorized",
    "Unavailable",
    "load_policy",
    "load_spec",
    "record",
    "resume",
    "run",
    "save_report",
    "save_tensorboard",
]

# Imported on first use, so that `import watchlearn` and `watchlearn --help` are quick.
_LAZY_EXPORTS = {
    "Box": "models.spaces",
    "Client": "client",
    "ControlOptions": "control",
    "Discrete": "models.spaces",
    "EvaluationEvent": "callbacks",
    "HOLD": "control",
    "Policy": "policy",
    "load_policy": "policy",
    "load_spec": "spec_files",
    "record": "recording",
    "resume": "engine",
    "run": "engine",
    "save_report": "engine",
    "save_tensorboard": "tensorboard",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'watchlearn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"watchlearn.{_LAZY_EXPORTS[name]}"), name)
