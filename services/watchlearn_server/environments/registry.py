"""Where Gymnasium environments come from: the operator's modules, and plug-ins."""

import functools
import importlib
import importlib.metadata
import importlib.util
import logging
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

import gymnasium
from gymnasium.envs.registration import load_env_creator

from watchlearn.errors import InvalidInput

PLUGIN_GROUPS = ("watchlearn.environments", "gymnasium.envs")

logger = logging.getLogger(__name__)


def import_modules(names: Iterable[str]) -> None:
    """Run the modules that the operator named, which register environments."""
    for name in names:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InvalidInput.at("--env-module", f"cannot import {name}: {error}") from error


@functools.cache
def load_plugins() -> None:
    """An entry entry_point is a module to import, or a function to call."""
    if importlib.util.find_spec("ale_py"):  # It registers its games, but has no entry point.
        importlib.import_module("ale_py")
    for group in PLUGIN_GROUPS:
        for entry_point in importlib.metadata.entry_points(group=group):
            try:
                with warnings.catch_warnings(action="ignore"):  # Many register twice.
                    if callable(register := entry_point.load()):
                        register()
            except Exception as error:  # One broken package must not hide the others.
                logger.warning("the plug-in %s could not be loaded: %s", entry_point.value, error)


def is_registered(name: str) -> bool:
    """Plug-ins are slow to import, so they wait until an id is not known without them."""
    if name not in gymnasium.registry:
        load_plugins()
    return name in gymnasium.registry


def is_usable(name: str) -> bool:
    return is_registered(name) and _can_load(gymnasium.registry[name].entry_point)


def usable_ids() -> list[str]:
    """Gymnasium also registers those whose packages, such as MuJoCo, are not installed."""
    load_plugins()
    specs = dict(gymnasium.registry)
    return sorted(name for name, spec in specs.items() if _can_load(spec.entry_point))


def _can_load(entry_point: object) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except Exception:
        return False
    return not getattr(creator, "__name__", "").startswith("_raise_")
