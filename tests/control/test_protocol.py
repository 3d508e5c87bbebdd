"""The protocol itself, with no SDK."""

import asyncio
import collections
import dataclasses
import math
import subprocess
import time
import uuid
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import (
    ONE_STEP,
    drive_counter,
    load_transitions,
)

import watchlearn
from helpers import create_vector, get_store
from service_process import run_service
from watchlearn.v1 import control_pb2 as wire
from watchlearn.v1.control_pb2_grpc import ControlStub
from watchlearn_server.control.agent_cache import AgentCache
from watchlearn_server.control.service import ControlService


def build_open_request(stream, agent, **options):
    return wire.Request(stream_id=stream, open=wire.Open(drive=wire.Drive(agent=agent, **options)))


def build_step_request(stream, sequence):
    status = wire.STATUS_START if sequence == 1 else wire.STATUS_RUNNING
    message = wire.Step(
        statuses=[status], observations=create_vector(sequence).tobytes(), rewards=[0]
    )
    return wire.Request(stream_id=stream, sequence=sequence, step=message)


def test_a_repeat_gets_its_first_reply_and_a_gap_is_an_error(client, service, call):
    @settings(max_examples=15)
    @given(st.lists(st.integers(-3, 3), max_size=25))
    def check_offsets(offsets):
        name, first_replies = uuid.uuid4().hex, {}
        client.agents.create(name, 1, 50, max_hold=1, **ONE_STEP)
        assert call(build_open_request(name, name)).sequence == 0
        for offset in offsets:
            sequence = max(len(first_replies) + (1 if offset == 2 else offset), 1)
            reply = call(build_step_request(name, sequence))
            if sequence > len(first_replies) + 1:
                assert reply.error.code == "conflict"
            else:
                assert first_replies.setdefault(sequence, reply.actions) == reply.actions
                assert reply.durable <= len(first_replies)
        last = len(first_replies)
        assert call(build_open_request(name, name)).sequence == last
        assert (
            call(wire.Request(stream_id=name, sequence=last + 1, close=wire.Close())).durable
            == last + 1
        )
        assert load_transitions(service, name) == [
            (i, first_replies[i][0], 0, 0.5, i + 1) for i in range(1, last)
        ]

    check_offsets()


FINAL_STATUSES = wire.STATUS_TERMINATED, wire.STATUS_TRUNCATED
FLOATS = st.sampled_from([0, 1, -2.5, math.nan, math.inf])


def pairs(elements):
    return st.lists(elements, min_size=2, max_size=2)


WELL_FORMED_FIELDS = {
    "statuses": pairs(st.sampled_from([*wire.Status.values(), *[wire.STATUS_RUNNING] * 4])),
    "observations": pairs(st.integers(0, 2)).map(lambda values: create_vector(*values).tobytes()),
    "rewards": st.just([1, 1]),
    "actions": st.just([]) | pairs(st.integers(0, 1)),
    "masks": st.just(b"") | pairs(st.sampled_from([b"\0\1", b"\2\0", b"\1\1"])).map(b"".join),
}
ARBITRARY_FIELDS = {
    "statuses": pairs(st.integers(0, 6)) | st.just([1]),
    "observations": pairs(FLOATS).map(lambda v: create_vector(*v).tobytes())
    | st.binary(max_size=3),
    "rewards": st.lists(FLOATS, max_size=2),
    "actions": st.lists(st.integers(-1, 2), min_size=1, max_size=2),
    "masks": st.lists(st.integers(0, 1), min_size=3, max_size=4).map(bytes),
    "after_gap": st.just(True),
}
STEPS = st.sampled_from([*ARBITRARY_FIELDS, *[None] * 9]).flatmap(
    lambda field: st.builds(
        wire.Step, **WELL_FORMED_FIELDS | ({field: ARBITRARY_FIELDS[field]} if field else {})
    )
)


@dataclasses.dataclass
class EnvModel:
    in_episode: bool = False
    is_after_gap: bool = False
    has_action: bool = False


class StreamModel:
    """The rules of control.proto, for two environments with one input and two actions."""

    def __init__(self):
        self.envs = [EnvModel(), EnvModel()]

    def is_valid(self, step):
        has_valid_lengths = (
            (len(step.statuses), len(step.observations)) == (2, 8)
            and {len(step.rewards), len(step.actions)} <= {0, 2}
            and len(step.masks) in (0, 4)
        )
        return has_valid_lengths and all(self.is_valid_for_env(step, index) for index in (0, 1))

    def is_valid_for_env(self, step, index):
        env, status = self.envs[index], step.statuses[index]
        is_after_gap = env.is_after_gap or step.after_gap
        if status == wire.STATUS_IDLE:
            return True
        conditions = [
            status in wire.Status.values(),
            status == wire.STATUS_START or env.in_episode or is_after_gap,
            np.isfinite(np.frombuffer(step.observations, np.float32)[index]),
            status in FINAL_STATUSES or any(get_mask(step, index)),
        ]
        if status in (wire.STATUS_RUNNING, *FINAL_STATUSES) and not is_after_gap:
            conditions.append(step.rewards and math.isfinite(step.rewards[index]))
            conditions.append(step.actions[index] in (0, 1) if step.actions else env.has_action)
        return all(conditions)

    def update(self, step, reply):
        for index, env in enumerate(self.envs):
            env.is_after_gap |= step.after_gap
            if len(step.statuses) == 2 and step.statuses[index] == wire.STATUS_IDLE:
                continue
            env.is_after_gap = reply.HasField("error")
            if not env.is_after_gap:
                env.in_episode = step.statuses[index] not in FINAL_STATUSES
                env.has_action = reply.reasons[index] != wire.REASON_WATCHING


def get_mask(step, env_index):
    return (step.masks or b"1111")[2 * env_index : 2 * env_index + 2]


def check_decisions(step, reply, can_hold):
    decisions = zip(step.statuses, reply.actions, reply.reasons, strict=True)
    for env_index, (status, action, reason) in enumerate(decisions):
        assert (reason == wire.REASON_NONE) == (status in (wire.STATUS_IDLE, *FINAL_STATUSES))
        assert can_hold or reason != wire.REASON_WATCHING
        if reason not in (wire.REASON_NONE, wire.REASON_WATCHING):
            assert get_mask(step, env_index)[action]


@pytest.mark.parametrize("algorithm", ["bc", "sldrl"])
def test_valid_steps_get_allowed_actions_and_only_invalid_ones_are_refused(
    client, call, name, algorithm
):
    with client.datasets.demonstrate(name, 1, 2) as demo:
        for i in range(20):
            demo.show([i % 3], i % 2)
    client.agents.create(
        name, 1, 2, algorithm=algorithm, teachers=[{"kind": "live", "dataset": name}]
    )
    error_code_counts = collections.Counter()

    @settings(max_examples=30)
    @given(st.lists(STEPS, min_size=10, max_size=30), st.booleans(), st.integers(0, 3))
    def check_steps(steps, can_hold, repeat):
        stream, model = uuid.uuid4().hex, StreamModel()
        call(
            build_open_request(
                stream, name, environments=2, can_hold=can_hold, action_repeat=repeat
            )
        )
        for sequence, step in enumerate(steps, 1):
            reply = call(wire.Request(stream_id=stream, sequence=sequence, step=step))
            expected_code = "" if model.is_valid(step) else "invalid_step"
            assert (reply.sequence, reply.error.code) == (sequence, expected_code), reply.error
            if not expected_code:
                check_decisions(step, reply, can_hold)
            model.update(step, reply)
            error_code_counts[expected_code] += 1
        assert not call(
            wire.Request(stream_id=stream, sequence=sequence + 1, close=wire.Close())
        ).error.code

    check_steps()
    assert min(error_code_counts[""], error_code_counts["invalid_step"]) > 50


def test_invalid_open_requests_and_limits(client, call, name):
    client.agents.create(name, 1, 2)
    for request, code in [
        (build_step_request("never-opened", 1), "not_found"),
        (build_open_request("id", "nobody"), "not_found"),
        (build_open_request("a|b", name), "invalid_input"),
        (build_open_request("id", name, max_epsilon=2), "invalid_input"),
        (build_open_request("id", name, environments=1025), "limit_exceeded"),
    ]:
        assert call(request).error.code == code
    with pytest.raises(grpc.RpcError) as raised:
        call(wire.Request(step=wire.Step(observations=bytes(17 * 2**20))))
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_call_cancelled_while_opening_leaves_no_stream(client, channel, metadata, name):
    agent = client.agents.create(name, 1, 2)
    agent.connect().close()
    for i in range(60):
        call = ControlStub(channel).Stream(
            iter([build_open_request(f"s{i}", name)]), metadata=metadata
        )
        time.sleep(i / 10_000)
        call.cancel()
    time.sleep(1.5)
    assert agent.refresh().streams == 0


def test_streams_past_the_limit_are_refused_at_once(client, service, name, metadata):
    client.agents.create(name, 1, 2)

    async def open_streams():
        store = get_store(service)
        server = ControlService(store, AgentCache(store), service.token, max_streams=2)
        call = SimpleNamespace(invocation_metadata=lambda: metadata)
        return [(await server.Call(build_open_request(i, name), call)).error.code for i in "abca"]

    assert asyncio.run(open_streams()) == ["", "", "limit_exceeded", ""]


def test_all_but_health_needs_the_token(channel, metadata):
    health = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service="watchlearn.v1.Control")
    )
    assert health.status == health.SERVING

    def reflect(**options):
        requests = iter(
            [reflection_pb2.ServerReflectionRequest(file_containing_symbol="watchlearn.v1.Control")]
        )
        return next(
            reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
                requests, **options
            )
        )

    assert b"STATUS_HELD" in reflect(metadata=metadata).SerializeToString()
    stub, wrong = ControlStub(channel), [("authorization", "Bearer wrong")]
    for attempt in (
        reflect,
        lambda: stub.Call(wire.Request()),
        lambda: next(stub.Stream(iter([]), metadata=wrong)),
    ):
        with pytest.raises(grpc.RpcError) as raised:
            attempt()
        assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_tls(tmp_path):
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem {subject}"
    subprocess.run(command.split(), check=True, capture_output=True)
    with run_service(
        tmp_path, "--workers=0", "--tls-cert=cert.pem", "--tls-key=key.pem"
    ) as service:
        agent = watchlearn.Client(service.url, service.token, ca_file="cert.pem").agents.create(
            "a", 1, 2
        )
        with agent.connect() as control:
            drive_counter(control, 5)
        assert agent.refresh().steps == 5
        with pytest.raises(watchlearn.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            service.client().agents.create("b", 1, 2)
