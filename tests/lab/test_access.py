"""Tokens and their scopes, on every route and RPC."""

import json
import re

import httpx
import pytest

import watchlearn
from helpers import SMALL, get_store, run_cli, wait_until

PUBLIC_ROUTES = {"/healthz", "/readyz", "/v1/sessions"}
ANY_SCOPE_ROUTES = {"/v1/me", "/v1/sign-in-codes", "/v1/sessions/current", "/v1/control"}


def get_route_statuses(service, token):
    headers = {"Authorization": f"Bearer {token}"}
    # A route's first request may import a large library, which outlasts the default timeout.
    with httpx.Client(base_url=service.url, headers=headers, timeout=120) as http:
        return {
            (method, route): http.request(method, re.sub(r"{\w+}", "1", route)).status_code
            for route, methods in http.get("/openapi.json").json()["paths"].items()
            for method in methods
            if route not in PUBLIC_ROUTES
        }


def test_every_private_route_requires_a_token(service):
    statuses = get_route_statuses(service, "wrong")
    assert ("get", "/metrics") in statuses
    assert set(statuses.values()) == {401}


def test_a_read_token_changes_nothing(service, client):
    token = client.tokens.create("reader", "read").token
    for (method, route), status in get_route_statuses(service, token).items():
        is_forbidden = route.startswith(("/v1/play", "/v1/tokens")) or (
            method != "get" and route not in ANY_SCOPE_ROUTES
        )
        assert (status == 403) == is_forbidden, (method, route)
    client.agents.create("shown", 1, 2, algorithm="dqn")
    reader = watchlearn.Client(service.url, token)
    with reader.agents.get("shown").connect(learn=False) as control:
        assert control.reset([0.0]) in (0, 1)
    for write_operation in (
        reader.agents.get("shown").connect,
        lambda: reader.datasets.demonstrate("d", 1, 2),
    ):
        with pytest.raises(watchlearn.Forbidden):
            write_operation()


def test_a_study_link_grants_no_other_access(service, client):
    own_token, other_token = (
        client.studies.link(client.studies.create(n).id).split("#")[1] for n in "ab"
    )
    for (method, route), status in get_route_statuses(service, own_token).items():
        assert (status == 403) != route.startswith("/v1/play"), (method, route)
    headers = [{"Authorization": f"Bearer {token}"} for token in (own_token, other_token)]
    scene = httpx.post(f"{service.url}/v1/play/players", headers=headers[0], timeout=60).json()
    assert not re.search(r"payoff|novice|expert|\d\.\d", json.dumps(scene))
    player = f"{service.url}/v1/play/players/{scene['player']}"
    assert [httpx.get(player, headers=header).status_code for header in headers] == [200, 404]
    with pytest.raises(watchlearn.Unauthorized):
        watchlearn.Client(service.url, own_token).datasets.demonstrate("d", 1, 2)


def test_revoking_ends_streams_and_sign_ins_and_only_hashes_are_stored(service, client):
    token = run_cli("tokens", "create", "ada", env=service.environment).stdout.strip()
    ada = watchlearn.Client(service.url, token)
    code = {"code": ada.dashboard_link().split("=")[1]}
    browser = watchlearn.Client(
        service.url, httpx.post(f"{service.url}/v1/sessions", json=code).json()["token"]
    )
    assert httpx.post(f"{service.url}/v1/sessions", json=code).status_code == 401
    assert browser.status().parts
    connection = get_store(service).connection
    assert token.encode() not in b"".join(
        [*connection.call("keys"), connection.call("dump", "wl:tokens")]
    )
    control = ada.agents.create("adas", 1, 2, algorithm="dqn").connect()
    run_cli("tokens", "revoke", "ada", env=service.environment)
    for revoked in ada, browser:
        with pytest.raises(watchlearn.Unauthorized):
            revoked.submit(SMALL)
    with pytest.raises(watchlearn.Unauthorized):
        wait_until(lambda: control.reset([0.0]) is None, 5)
