"""Binds Python functions to their data and compiles them with Numba.

A struct is a `NamedTuple` under `@jit_struct`. It holds arrays, records, numbers, `PythonCallback`
objects, other structs, and non-empty lists of structs of one type. A `jitable` function is plain
Python until `bind` compiles it together with every method that it calls. Compiled code allocates
nothing, so it needs no reference counts, which would cost more than the arithmetic.
"""

import functools
import hashlib
import inspect
import logging
import threading
import types as python_types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import event, types
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, overload, register_jitable

from watchlearn_server.jit import cache
from watchlearn_server.jit.layout import StructType, append_descriptor, read_field
from watchlearn_server.jit.pipeline import CalleeCompiler, EntryCompiler

logger = logging.getLogger(__name__)
_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": CalleeCompiler,
}
_methods: dict[tuple[type, str], Callable[..., Any]] = {}
_lock = threading.Lock()


def jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Let compiled code call this function."""
    register_jitable(**_OPTIONS)(function)
    return function


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jitable`, for a small function whose call would cost more than its body."""
    register_jitable(forceinline=True, **_OPTIONS)(function)
    return function


def inline_view[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inline`, for a function that returns a view: no compiled function can do that."""
    register_jitable(inline="always", **_OPTIONS | {"_nrt": True})(function)
    return function


def jit_struct[Struct: type](cls: Struct) -> Struct:
    """Let compiled code call this class's methods. Those it never calls may be any Python."""
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            _methods[cls, name] = jitable(method)
    return cls


def overridable[Function: Callable[..., Any]](default: Function) -> Function:
    """For an optional method: a call runs its first argument's method of this name, if any."""

    def select(struct: StructType, *args: Any) -> Callable[..., Any]:
        return _methods.get((struct.cls, default.__name__), default)

    overload(default, jit_options=_OPTIONS, strict=False)(select)
    return default


@templates.infer_getattr
class _Attributes(templates.AttributeTemplate):  # type: ignore[misc]
    """Types a struct's fields, and `struct.method(*args)` as the call `method(struct, *args)`."""

    key = StructType

    def generic_resolve(self, owner: StructType, name: str) -> Any:
        if name in owner.fields:
            return owner.fields[name][1]
        method = _methods.get((owner.cls, name))
        return method and _get_bound_type(method, owner)


@functools.cache
def _get_bound_type(method: Callable[..., Any], owner: Any) -> Any:
    def resolve(typing: Any, args: tuple[Any, ...]) -> tuple[Any, Any]:
        function = typing.resolve_value_type(method)
        return function, function.get_call_type(typing, args, {})

    class Call(templates.AbstractTemplate):  # type: ignore[misc]
        key = (method, owner)

        def generic(self, args: tuple[Any, ...], keywords: Any) -> Any:
            signature = resolve(self.context, (owner, *args))[1]
            return templates.signature(signature.return_type, *signature.args[1:], recvr=owner)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        call = context.get_function(*resolve(context.typing_context, signature.args))
        context.add_linking_libs(getattr(call, "libs", ()))
        return call(builder, args)

    lower_builtin(Call.key, types.VarArg(types.Any))(emit)
    return types.BoundFunction(Call, owner)


_function: Any = None  # Each entry point has its own of these two.
_read_structs: Any = None


def _call(address: int, *args: Any) -> Any:
    return _function(*(_read_structs(address) + args))


def bind[Value](function: Callable[..., Value], *structs: Any) -> Callable[..., Value]:
    """`functools.partial`, compiled. The call releases the GIL. Bound arrays stay shared."""
    words: list[int] = []
    blocks: list[Any] = []
    layout = tuple((len(words), append_descriptor(each, words, blocks)) for each in structs)
    block = np.array(words, np.int64)
    with _lock:
        bound = functools.partial(_get_entry_point(function, layout), block.ctypes.data)
    bound.__dict__["keep_alive"] = block, blocks, structs
    return bound


@functools.cache
def _get_entry_point(function: Callable[..., Any], layout: tuple[tuple[int, Any], ...]) -> Any:
    def read_structs(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            block = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
            structs = [read_field(context, builder, block, *each) for each in layout]
            return context.make_tuple(builder, signature.return_type, structs)

        return types.Tuple([numba_type for _, numba_type in layout])(types.int64), emit

    callee = function if function in _methods.values() else jitable(function)
    entry_globals = {"_function": callee, "_read_structs": intrinsic(read_structs)}
    entry = python_types.FunctionType(_call.__code__, globals() | entry_globals)
    # The name is the cache's key, so it stands for the function and the types of its structs.
    digest = hashlib.sha256(f"{function.__module__} {layout}".encode()).hexdigest()
    entry.__qualname__ = f"{function.__qualname__}_{digest[:12]}"
    previous_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache.get_directory())
    try:
        dispatcher = numba.njit(
            entry,
            cache=True,
            nogil=True,
            no_cfunc_wrapper=True,
            error_model="numpy",
            pipeline_class=EntryCompiler,
        )
    finally:
        numba.config.CACHE_DIR = previous_directory
    dispatcher.compile = cache.with_file_lock(dispatcher.compile, entry.__qualname__)
    return dispatcher


class _CompileListener(event.Listener):  # type: ignore[misc]
    has_logged = False

    def on_start(self, started: Any) -> None:
        if not self.has_logged and started.data["dispatcher"].py_func.__module__ == __name__:
            self.has_logged = True
            logger.warning("Compiling kernels for this machine. That is needed only once.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
