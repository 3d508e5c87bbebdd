"""Logging as JSON lines, or as text on a terminal. Tokens and passwords are redacted."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from watchlearn.errors import InvalidInput

LEVEL_VARIABLE = "WATCHLEARN_LOG_LEVEL"
_SECRETS = re.compile(r"wl_[\w-]{43}|(?<=Bearer )\S+|(?<=://)[^/@\s]+(?=@)|(?<=password=)[^&\s]+")
_FIELDS = ("job", "shard", "agent")


class _Formatter(logging.Formatter):
    def __init__(self, process_name: str, as_text: bool) -> None:
        super().__init__()
        self._process_name, self._as_text = process_name, as_text

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        context = {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        message = _SECRETS.sub("***", super().format(record))
        if self._as_text:
            pairs = (f"{name}={value}" for name, value in context.items())
            return " ".join([time, self._process_name, *pairs, message])
        source = {"time": time, "level": record.levelname.lower(), "part": self._process_name}
        return json.dumps(source | {"pid": record.process, **context, "message": message})


def parse_level(name: str) -> int:
    if name.lower() not in ("info", "warning", "error"):
        raise InvalidInput(f"{LEVEL_VARIABLE} must be info, warning or error, not {name!r}")
    return logging.getLevelNamesMapping()[name.upper()]


def configure_logging(process_name: str, level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process_name, sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("watchlearn_server").setLevel(level)
    if level > logging.INFO:  # Also for libraries that set their own levels or handlers.
        logging.disable(level - 1)
