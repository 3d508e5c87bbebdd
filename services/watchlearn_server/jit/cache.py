"""The cache of compiled code.

Numba checks only the file of the function it caches, so it would miss an edit to anything that
function calls. The directory's name therefore holds a hash of every source file that has kernels.
"""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numba
import platformdirs

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def get_directory() -> Path:
    digest = hashlib.sha256(f"{sys.version} {numba.__version__}".encode())
    for path in sorted(_PACKAGE.rglob("*.py")):
        source = path.read_bytes()
        if b"watchlearn_server.jit" in source or path.parent.name == "jit":
            digest.update(source)
    root = os.environ.get("WATCHLEARN_CACHE_DIR") or platformdirs.user_cache_dir("watchlearn")
    return Path(root) / "kernels" / digest.hexdigest()[:16]


@functools.cache
def get_module_fingerprint(module: str) -> str:
    """A module's name, and its source if that is a user's, which `get_directory` does not hash."""
    file = getattr(sys.modules.get(module), "__file__", None)
    is_internal = file is None or Path(file).is_relative_to(_PACKAGE)
    return module if is_internal else f"{module} {Path(str(file)).read_bytes()!r}"


def with_file_lock(compile_: Callable[[Any], Any], name: str) -> Callable[[Any], Any]:
    """Of the processes that need one kernel, the first compiles it and the others load it."""

    def compile_locked(signature: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # The lock is optional. Timeout is an OSError.
                stack.enter_context(filelock.FileLock(get_directory() / f"{name}.lock", timeout=60))
            return compile_(signature)

    return compile_locked
