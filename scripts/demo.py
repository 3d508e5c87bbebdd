"""`make demo`: start a service, run examples/foraging.yaml on it over HTTP, and stop it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from service_process import run_service
from watchlearn.errors import Unavailable

SPEC = Path(__file__).parents[1] / "examples" / "foraging.yaml"


def run_demo(data_dir: Path, log_path: Path, options: list[str]) -> int:
    """Return the exit code of `watchlearn run`, or 1 if the service does not start."""
    try:
        with log_path.open("w") as log, run_service(data_dir, stderr=log) as service:
            print(f"A service is running at {service.url}.")
            print("The first run on a machine compiles its kernels, so it is slower.", flush=True)
            command = [sys.executable, "-m", "watchlearn", "run", str(SPEC), *options]
            return subprocess.run(command, env=service.environment).returncode
    except Unavailable:
        print("The service could not start.", file=sys.stderr)
        return 1


def extract_message(line: str) -> str:
    """The service writes its log records as JSON, and its start-up errors as text."""
    try:
        return str(json.loads(line)["message"])
    except ValueError, LookupError, TypeError:
        return line


def main() -> int:
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "service.log")
        exit_code = run_demo(Path(directory, "data"), log_path, sys.argv[1:])
        if exit_code:
            for line in log_path.read_text().splitlines():
                print(extract_message(line), file=sys.stderr)
    return exit_code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
