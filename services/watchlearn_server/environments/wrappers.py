"""The state that a Gymnasium environment's wrappers keep between episodes, as arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd
from numpy.typing import NDArray

from watchlearn.gym_wrappers import list_layers

type WrapperState = dict[str, NDArray[Any]]

_NUMERIC_TYPES = (bool, int, float, np.bool_, np.number, np.ndarray)
_SETTING_TYPES = (str, type(None), gymnasium.Space)
_BASE_ATTRIBUTES = {"env", "_metadata", "_cached_spec", "_saved_kwargs"}
# Gymnasium's own wrappers keep nothing else past a reset that could change a run.
_STATISTICS = {"return_rms", "discounted_reward"}
_PASS_THROUGH_STEPS = {
    cls.step
    for cls in (
        gymnasium.Wrapper,
        gymnasium.ActionWrapper,
        gymnasium.ObservationWrapper,
        gymnasium.wrappers.OrderEnforcing,
        gymnasium.wrappers.PassiveEnvChecker,
        gymnasium.wrappers.RecordEpisodeStatistics,
        gymnasium.wrappers.TimeLimit,
    )
}


def may_change_rewards(env: Any) -> bool:
    """False if every wrapper is known to pass each reward through unchanged."""
    return any(type(wrapper).step not in _PASS_THROUGH_STEPS for wrapper in list_layers(env)[1:])


def _get_named_wrappers(env: Any) -> dict[str, Any]:
    """Keyed by class name and index among wrappers of that class, from the innermost."""
    if not isinstance(env, gymnasium.Wrapper):
        return {}
    inner, kind = _get_named_wrappers(env.env), type(env).__name__
    return inner | {f"{kind} {sum(name.split()[0] == kind for name in inner)}": env}


def _iter_attributes(env: Any) -> Iterator[tuple[str, Any, str]]:
    """A path for each attribute that may hold state, with its owner and its name."""
    for wrapper_name, wrapper in _get_named_wrappers(env).items():
        is_builtin = type(wrapper).__module__.startswith("gymnasium.")
        names = vars(wrapper).keys()
        for name in sorted(names & _STATISTICS if is_builtin else names - _BASE_ATTRIBUTES):
            value = getattr(wrapper, name)
            if isinstance(value, RunningMeanStd):
                yield from ((f"{wrapper_name}.{name}.{each}", value, each) for each in vars(value))
            else:
                yield f"{wrapper_name}.{name}", wrapper, name


def _is_numeric(value: Any) -> bool:
    return isinstance(value, _NUMERIC_TYPES) and np.asarray(value).dtype.kind in "biuf"


def is_state_numeric(env: Any) -> bool:
    """Whether `get_state` captures all the state that the wrappers could have."""
    values = (getattr(owner, name) for _, owner, name in _iter_attributes(env))
    return all(_is_numeric(v) or isinstance(v, _SETTING_TYPES) or callable(v) for v in values)


def get_state(env: Any) -> WrapperState:
    """Each name ends in the type of the value, which determines the precision of arithmetic."""
    state = {}
    for path, owner, name in _iter_attributes(env):
        if _is_numeric(value := getattr(owner, name)):
            kind = "numpy" if isinstance(value, np.generic) else type(value).__name__
            state[f"{path}.{kind}"] = np.array(value, order="C")
    return state


def set_state(env: Any, state: Mapping[str, NDArray[Any]], frozen: bool) -> None:
    """With `frozen`, which evaluation uses, running statistics are no longer updated."""
    wrappers = _get_named_wrappers(env)
    for path, array in state.items():
        wrapper_name, *parents, name, kind = (
            path.split(".") if path.count(".") > 1 else ["", "", ""]
        )
        if wrapper_name not in wrappers:
            continue
        owner = (
            getattr(wrappers[wrapper_name], parents[0], None) if parents else wrappers[wrapper_name]
        )
        current = getattr(owner, name, None)
        if owner is not None and (current is None or _is_numeric(current)):
            value = array.copy() if kind == "ndarray" else array.reshape(())[()]
            setattr(owner, name, value if kind in ("ndarray", "numpy") else value.item())
    for wrapper in wrappers.values() if frozen else ():
        if hasattr(wrapper, "update_running_mean"):
            wrapper.update_running_mean = False
