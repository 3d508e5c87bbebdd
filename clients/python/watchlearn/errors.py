"""The exception tree. The service raises these classes, and the SDK raises them again."""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """The root of every error that watchlearn raises."""

    code = "error"

    def __init__(self, message: str, problems: list[dict[str, str]] | None = None) -> None:
        super().__init__(message)
        self.problems = problems or []
        """The `field` and a `message` for each invalid field of the input."""

    def to_wire(self) -> dict[str, Any]:
        return {"code": self.code, "message": str(self), "problems": self.problems}


class InvalidInput(Error):
    """A spec, file or argument was rejected, and nothing was changed."""

    code = "invalid_input"

    @classmethod
    def at(cls, field: str, message: str) -> InvalidInput:
        return cls(f"{field}: {message}", [{"field": field, "message": message}])


class InvalidStep(InvalidInput):
    """A step was rejected. The agent is unchanged and the stream stays open."""

    code = "invalid_step"


class Unauthorized(Error):
    """The bearer token is missing, wrong or revoked."""

    code = "unauthorized"


class Forbidden(Unauthorized):
    """The token's scope does not allow this."""

    code = "forbidden"


class NotFound(Error):
    """There is no such job, agent, version or dataset."""

    code = "not_found"


class Conflict(Error):
    """The request conflicts with the current state: a name is taken, a job has not ended."""

    code = "conflict"


class LimitExceeded(Error):
    """The request exceeds a documented size or count limit."""

    code = "limit_exceeded"


class Unavailable(Error):
    """The service, or its Redis, is temporarily unreachable."""

    code = "unavailable"


class Timeout(Error):
    """The caller's timeout expired. The job continues."""

    code = "timeout"


class JobFailed(Error):
    """The job ended without a result."""

    code = "job_failed"


class JobCancelled(JobFailed):
    """The job was cancelled."""

    code = "job_cancelled"


def from_wire(code: str, message: str, problems: list[dict[str, str]] | None = None) -> Error:
    """Rebuild the error that the service raised. An unknown code gives a plain `Error`."""
    classes = [Error]
    for cls in classes:
        if cls.code == code:
            return cls(message, problems)
        classes.extend(cls.__subclasses__())
    return Error(message, problems)
