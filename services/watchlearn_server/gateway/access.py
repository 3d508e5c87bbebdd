"""Authentication and authorization, /v1/tokens, and browser sessions."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from watchlearn.errors import Forbidden
from watchlearn.models.base import Input
from watchlearn.models.service import IssuedToken, NewToken, TokenInfo
from watchlearn_server.gateway.context import Service
from watchlearn_server.store.tokens import Principal

router, self_router, public_router = (APIRouter(tags=["tokens"]) for _ in range(3))
BEARER_SCHEME = HTTPBearer(auto_error=False)  # Declares the header in OpenAPI.


def _authenticate(
    request: Request, service: Service, _: Annotated[Any, Depends(BEARER_SCHEME)]
) -> Principal:
    return service.store.tokens.authenticate(
        request.headers.get("authorization", ""), service.config.token
    )


Caller = Annotated[Principal, Depends(_authenticate)]


async def require_api_scope(caller: Caller) -> None:
    if caller.info.scope == "play":
        raise Forbidden("this token is for playing one study, and grants no other access")


async def require_method_scope(request: Request, caller: Caller) -> None:
    """GET needs the scope `read` or `full`. Every other method needs `full`."""
    await require_api_scope(caller)
    if request.method != "GET":
        await _require_full_scope(caller)


async def _require_full_scope(caller: Caller) -> None:
    if caller.info.scope != "full":
        raise Forbidden(f"the token {caller.info.name!r} can only read")


@router.post("/tokens", status_code=201)
def create_token(body: NewToken, service: Service) -> IssuedToken:
    return service.store.tokens.create(body.name, body.scope)


@router.get("/tokens", dependencies=[Depends(_require_full_scope)])
def list_tokens(service: Service) -> list[TokenInfo]:
    return service.store.tokens.list_named()


@router.delete("/tokens/{name}", status_code=204)
def revoke_token(name: str, service: Service) -> None:
    """It stops working at once, with the browsers that it signed in. Its streams end in 2 s."""
    service.store.tokens.revoke(name)


class Code(Input):
    code: str


class Session(BaseModel):
    token: str


@self_router.get("/me", name="who_am_i")
async def get_caller(caller: Caller) -> TokenInfo:
    return caller.info


@self_router.post("/sign-in-codes", status_code=201)
def create_code(caller: Caller, service: Service) -> Code:
    """For the dashboard's link, `/#code=CODE`. It works once, within five minutes."""
    return Code(code=service.store.tokens.create_sign_in_code(caller.digest))


@public_router.post("/sessions", status_code=201)
def sign_in(body: Code, service: Service) -> Session:
    """Exchange a code for a 30-day token with the scope of the code's creator."""
    return Session(token=service.store.tokens.sign_in(body.code))


@self_router.delete("/sessions/current", status_code=204)
def sign_out(request: Request, service: Service) -> None:
    service.store.tokens.sign_out(request.headers["authorization"].partition(" ")[2].strip())
