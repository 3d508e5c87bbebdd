import contextlib
import random
import socket
import threading
import time
import uuid

import grpc
import httpx
import pytest

from watchlearn.control.connection import StreamConnection
from watchlearn.v1.control_pb2_grpc import ControlStub


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def metadata(service):
    return [("authorization", f"Bearer {service.token}")]


@pytest.fixture
def grpc_port(service, metadata):
    return httpx.get(f"{service.url}/v1/control", headers=dict(metadata)).json()["port"]


@pytest.fixture
def channel(grpc_port):
    with grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel:
        yield channel


@pytest.fixture
def call(channel, metadata):
    return lambda request: ControlStub(channel).Call(request, metadata=metadata)


class Proxy:
    """A loopback relay that can stall, or disconnect in the middle of a message."""

    def __init__(self, port):
        self.listener, self.port = socket.create_server(("127.0.0.1", 0)), port
        self.disconnect_probability, self.disconnect_count, self.random = 0.0, 0, random.Random(0)
        self.stalled_until = 0.0
        threading.Thread(target=self.accept_connections, daemon=True).start()

    def accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                connections = (
                    self.listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self.port)),
                )
                for connection in connections:  # Before a relay thread can close one.
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for source, sink in connections, reversed(connections):
                    threading.Thread(
                        target=self.relay_data, args=(source, sink), daemon=True
                    ).start()

    def relay_data(self, source, sink):
        with source, contextlib.suppress(OSError):
            while data := source.recv(65536):
                time.sleep(max(self.stalled_until - time.monotonic(), 0))
                if self.random.random() < self.disconnect_probability:
                    self.disconnect_count += 1
                    sink.sendall(data[: self.random.randint(0, len(data))])
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(grpc_port, monkeypatch):
    """The SDK's streams go through it."""
    proxy, create_channel = Proxy(grpc_port), StreamConnection._new_channel

    def create_proxied_channel(connection, server):
        return create_channel(
            connection, server.model_copy(update={"port": proxy.listener.getsockname()[1]})
        )

    monkeypatch.setattr(StreamConnection, "_new_channel", create_proxied_channel)
    with proxy.listener:
        yield proxy
