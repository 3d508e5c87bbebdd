"""Calls from compiled code back into Python: to a Gymnasium environment, or a torch network."""

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model


class PythonCallback:
    """A Python object that a struct may hold.

    Compiled code can call its methods with integer arguments, and takes the GIL to do so. They
    return results through shared arrays. Their exceptions propagate to the Python caller.
    """


class _CallbackType(types.Type):  # type: ignore[misc]
    pass


CALLBACK = _CallbackType("PythonCallback")


@register_model(_CallbackType)
class _Address(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: _CallbackType) -> None:
        super().__init__(manager, numba_type, ir.IntType(64))


@templates.infer_getattr
class _Methods(templates.AttributeTemplate):  # type: ignore[misc]
    key = _CallbackType

    def generic_resolve(self, owner: _CallbackType, name: str) -> Any:
        return _get_method_type(name)


@functools.cache
def _get_method_type(name: str) -> Any:
    class Call(templates.AbstractTemplate):  # type: ignore[misc]
        key = (PythonCallback, name)

        def generic(self, args: tuple[Any, ...], keywords: Any) -> Any:
            return templates.signature(types.none, *[types.int64] * len(args), recvr=CALLBACK)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        numbers = [python.long_from_longlong(each) for each in args[1:]]
        result = python.call_method(builder.inttoptr(args[0], python.pyobj), name, numbers)
        raised = cgutils.is_null(builder, result)
        for each in [*numbers, result]:
            python.decref(each)
        python.gil_release(gil)
        with cgutils.if_unlikely(builder, raised):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    lower_builtin(Call.key, types.VarArg(types.Any))(emit)
    return types.BoundFunction(Call, CALLBACK)
