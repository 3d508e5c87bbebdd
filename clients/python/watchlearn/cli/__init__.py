"""The `watchlearn` command."""

import gc
import io
import os
import sys
from collections.abc import Sequence

from watchlearn.cli.arguments import create_parser
from watchlearn.cli.display import print_status
from watchlearn.errors import Error, InvalidInput


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(50_000)  # Collecting while Numba and pydantic load takes a fifth of a second.
    arguments = create_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may be any Unicode, in any locale.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        arguments.handler(arguments)
    except Error as error:
        print_status(f"error: {error}")
        _print_notes(error)
        return 2 if isinstance(error, InvalidInput) else 1
    except KeyboardInterrupt as interrupt:
        _print_notes(interrupt)
        return 130
    except SystemExit as interrupt:  # SIGTERM or SIGHUP during an in-process run.
        _print_notes(interrupt)
        raise
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _print_notes(error: BaseException) -> None:
    for note in getattr(error, "__notes__", ()):
        print_status(note)
