"""The JSON body and the HTTP status of each error, and their OpenAPI description."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from watchlearn import errors
from watchlearn.models.base import convert_validation_errors
from watchlearn_server.gateway.middleware import build_body_limit_error

HTTP_STATUS: dict[type[errors.Error], int] = {
    errors.InvalidInput: 422,
    errors.Forbidden: 403,
    errors.Unauthorized: 401,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.JobFailed: 409,
    errors.LimitExceeded: 413,
    errors.Unavailable: 503,
}


class Problem(BaseModel):
    field: str
    message: str
    line: str | None = None
    """In a submitted spec."""


class ErrorBody(BaseModel):
    code: str
    message: str
    problems: list[Problem]


ERROR_RESPONSES: dict[int | str, Any] = {
    status: {"model": ErrorBody} for status in [400, *HTTP_STATUS.values()]
}
# For a route whose success is not JSON: FastAPI would give `model` that route's media type.
JSON_ERROR_RESPONSES: dict[int | str, Any] = {
    status: {
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorBody"}}}
    }
    for status in ERROR_RESPONSES
}


def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = convert_validation_errors(error.errors())
    if isinstance(error, HTTPException) and error.status_code == 413:
        error = build_body_limit_error(request.scope)
    if isinstance(error, HTTPException):
        kind = errors.NotFound if error.status_code == 404 else errors.InvalidInput
        return JSONResponse(kind(error.detail).to_wire(), error.status_code, error.headers)
    if isinstance(error, ClientDisconnect):
        error = errors.InvalidInput("the client disconnected during the request")
    assert isinstance(error, errors.Error)
    status = next((code for cls, code in HTTP_STATUS.items() if isinstance(error, cls)), 500)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return Response(json.dumps(error.to_wire()), status, headers, "application/json")
