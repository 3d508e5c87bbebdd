"""Generated requests and messages find no 500 and no crash."""

import os
import re
import subprocess
import sys

import grpc
import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import find_service_processes
from service_process import run_service
from watchlearn.v1 import control_pb2 as wire
from watchlearn.v1.control_pb2_grpc import ControlStub

EXAMPLE_MULTIPLIER = int(os.environ.get("FUZZ_EFFORT", "1"))  # `make faults` raises it.
YAML_MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{', '.join([f'*a{i}'] * 9)}]}}\n" for i in range(12)
)
SCALARS = {
    "string": st.sampled_from(
        [
            "",
            "fuzzed",
            "é/..",
            "{}",
            '{"observation": {"shape": [1]}, "action": {"n": 2}}',
            '{"estimator": "naive"}',
        ]
    ),
    "bytes": st.binary(max_size=9) | st.sampled_from([b"\0\0\xc0\x7f", bytes(4), bytes(8)]),
    "bool": st.booleans(),
    "double": st.floats(),
    "uint32": st.sampled_from([0, 1, 2, 1025, 2**32 - 1]),
    "uint64": st.sampled_from([0, 1, 2**53, 2**64 - 1]),
    "sint32": st.sampled_from([0, 1, -1, 2**31 - 1, -(2**31)]),
    "enum": st.integers(0, 7),
}


def build_message_strategy(descriptor):
    names = (
        {getattr(descriptor.fields[0], f"TYPE_{n.upper()}"): n for n in SCALARS}
        if descriptor.fields
        else {}
    )
    fields = {}
    for field in descriptor.fields:
        strategy = (
            build_message_strategy(field.message_type)
            if field.message_type
            else SCALARS[names[field.type]]
        )
        fields[field.name] = st.lists(strategy, max_size=2) if field.is_repeated else strategy
    return st.fixed_dictionaries({}, optional=fields)


@pytest.fixture(scope="module")
def fuzzed_service(isolated, tmp_path_factory):
    """It has no worker, so no generated job runs."""
    with run_service(tmp_path_factory.mktemp("fuzzed"), "--workers=0") as service:
        initial_pids = [
            process.pid
            for name in ("gateway", "control")
            for process in find_service_processes(service, name)
        ]
        yield service
        assert [
            process.pid
            for name in ("gateway", "control")
            for process in find_service_processes(service, name)
        ] == initial_pids


def run_schemathesis(service, *options):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"]
    common_options = [
        "--seed=0",
        "--checks=not_a_server_error",
        f"--max-examples={4 * EXAMPLE_MULTIPLIER}",
        "--suppress-health-check=all",
        "--exclude-path-regex=/events$",  # An endless response.
        "--request-timeout=120",
        f"--header=Authorization: Bearer {service.token}",
    ]
    process = subprocess.run([*command, *common_options, *options], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-6000:]
    return process.stdout


def test_schemathesis_finds_no_server_error(fuzzed_service):
    run_schemathesis(fuzzed_service, "--phases=fuzzing")


@pytest.mark.long
def test_schemathesis_finds_no_server_error_in_linked_requests(fuzzed_service):
    time_limit = f"--max-time={30 * EXAMPLE_MULTIPLIER}"
    output = run_schemathesis(fuzzed_service, "--phases=stateful", time_limit)
    assert re.search(r"Scenarios: +[1-9]", output), output[-3000:]


def test_generated_messages_are_answered(fuzzed_service):
    fuzzed_service.client().agents.create("fuzzed", 1, 2, algorithm="dqn")
    metadata = [("authorization", f"Bearer {fuzzed_service.token}")]
    port = httpx.get(f"{fuzzed_service.url}/v1/control", headers=dict(metadata)).json()["port"]
    streams = iter(range(10**6))
    roles = [
        {"drive": {"agent": "fuzzed"}},
        {
            "demonstrate": {
                "dataset": "d",
                "spaces": '{"observation": {"shape": [1]}, "action": {"n": 2}}',
            }
        },
        {"play": {"agent": "p", "settings": '{"estimator": "naive"}'}},
    ]
    bodies = st.one_of(
        [
            build_message_strategy(f.message_type).map(lambda m, f=f: {f.name: m})
            for f in wire.Request.DESCRIPTOR.fields
            if f.message_type and f.name != "open"
        ]
    )

    @settings(max_examples=80 * EXAMPLE_MULTIPLIER)
    @given(
        st.sampled_from(roles)
        | build_message_strategy(wire.Open.DESCRIPTOR).filter(lambda m: "play" not in m),
        st.lists(bodies, max_size=5),
    )
    def exchange(open_message, later_messages):
        requests = [wire.Request(stream_id=f"s{next(streams)}", open=open_message)]
        requests += [wire.Request(sequence=i + 1, **body) for i, body in enumerate(later_messages)]
        assert len(list(stub.Stream(iter(requests), metadata=metadata))) == len(requests)

    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        stub = ControlStub(channel)
        exchange()


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("jobs", YAML_MERGE_BOMB, 413),
        ("jobs", " " * 2**21, 413),
        ("jobs", "seeds: [" + "1," * 60_000 + "]", 413),
        ("jobs", [b" " * 2**19] * 4, 413),
        ("studies", [b" " * 2**19] * 4, 413),
        ("studies", "[" * 10**5, 400),
        ("jobs", "env: !!bool x", 422),
        ("jobs", '{kind: evaluate, agent: "\\ud800"}', 422),
        ("sessions", '{"code": "a", "\\ud800": 1}', 422),
    ],
    ids=range(9),
)
def test_oversized_and_malformed_input_is_refused(fuzzed_service, route, body, status):
    content_type = "application/yaml" if route == "jobs" else "application/json"
    headers = {"Authorization": f"Bearer {fuzzed_service.token}", "Content-Type": content_type}
    response = httpx.post(f"{fuzzed_service.url}/v1/{route}", content=body, headers=headers)
    assert (response.status_code, bool(response.json()["message"])) == (status, True)
