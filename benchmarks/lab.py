"""A deployment on loopback: a Redis with a password, and each service in a separate process."""

import contextlib
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

import watchlearn
from watchlearn_server.serve.private_redis import find_server
from watchlearn_server.store import Store


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first true value. `Unavailable` counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        with contextlib.suppress(watchlearn.Unavailable):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)


class Command:
    """`watchlearn gateway`, `worker` or `control`. Its output is appended to `lab.log`."""

    def __init__(self, lab, arguments, variables, prefix):
        self._lab, self._command = lab, [*prefix, sys.executable, "-m", "watchlearn", *arguments]
        self._variables = {**os.environ, "WATCHLEARN_REDIS_URL": lab.redis_url, **variables}
        self.start()

    def start(self):
        self._ready = threading.Event()
        self.process = psutil.Popen(
            self._command,
            env=self._variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(
            target=self._read_output, args=(self.process, self._ready), daemon=True
        ).start()

    def _read_output(self, process, ready):
        for line in process.stdout:
            self._lab.log.append(line)
            if re.search(r"(is|are) ready", line):
                ready.set()

    def wait_until_ready(self):
        assert self._ready.wait(90), "".join(self._lab.log)
        return self

    def list_children(self):
        return [
            child for child in self.process.children() if child.status() != psutil.STATUS_ZOMBIE
        ]

    def stop(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.terminate()
        self.process.wait()


class Lab(contextlib.ExitStack):
    def __init__(self, directory, *redis_options, hosts=("127.0.0.1",), certificate=None):
        super().__init__()
        self.directory, self.log, self.password = Path(directory), [], secrets.token_hex(8)
        self.redis_port, self.port = find_free_port(), find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.redis_url = f"redis://:{self.password}@127.0.0.1:{self.redis_port}"
        options = ["--bind", *hosts, "--requirepass", self.password, "--dir", directory]
        options += ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        if certificate:
            self.redis_url = f"rediss{self.redis_url[5:]}?ssl_ca_certs={certificate}"
            options += ["--port", 0, "--tls-port", self.redis_port, "--tls-auth-clients", "no"]
            options += ["--tls-cert-file", certificate, "--tls-key-file", certificate]
        else:
            options += ["--port", self.redis_port]
        self._redis_command = [find_server(), *map(str, [*options, *redis_options])]
        self.store = Store(self.redis_url)
        self.start_redis()
        self.callback(lambda: (self.redis.kill(), self.redis.wait()))
        self.token = self.store.tokens.create("first", "full").token
        self.client = self.enter_context(watchlearn.Client(self.url, self.token))

    def start_redis(self):
        self.redis = psutil.Popen(self._redis_command, stdout=subprocess.DEVNULL)
        wait_until(lambda: self.store.connection.call("ping"))

    def start_command(self, *arguments, variables=None, prefix=()):
        self.callback((command := Command(self, arguments, variables or {}, prefix)).stop)
        return command

    def start_gateway(self):
        return self.start_command("gateway", f"--port={self.port}")

    def start_worker(self, *options, **command_options):
        return self.start_command("worker", "--workers=1", *options, **command_options)

    def start_control(self):
        return self.start_command("control", "--grpc-port=0")
