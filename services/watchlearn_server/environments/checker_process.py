"""The child process of `EnvironmentChecker`. Its arguments are the modules to import."""

import json
import math
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from watchlearn.errors import Error, InvalidInput
from watchlearn.models.specs import EnvSpec
from watchlearn_server import environments
from watchlearn_server.environments import registry
from watchlearn_server.environments.description import TaskDescription

ORPHAN_GRACE_SECONDS = 5


def _describe(spec_json: str) -> str:
    task = environments.create_local_task(EnvSpec.model_validate_json(spec_json))
    return TaskDescription.create(task).model_dump_json()


_METHODS: dict[str, Callable[[str], Any]] = {
    "can_make": environments.can_make,
    "is_registered": registry.is_registered,
    "list_environment_ids": lambda _: environments.list_environment_ids(),
    "describe": _describe,
}


def main() -> None:
    # An environment may print, or read its standard input.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    null_device = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_device, 0)
    os.dup2(null_device, 1)
    registry.import_modules(sys.argv[1:])
    for method, argument, seconds in map(json.loads, requests):
        signal.alarm(math.ceil(seconds) + ORPHAN_GRACE_SECONDS)  # In case the parent is killed.
        try:
            reply = {"value": _METHODS[method](argument)}
        except Error as error:
            reply = {"error": error.to_wire()}
        except Exception as error:  # An environment can raise anything.
            reply = {"error": InvalidInput.at("env", f"it raised {error!r}").to_wire()}
        signal.alarm(0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
