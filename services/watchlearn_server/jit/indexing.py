"""`struct[index]` for a struct that computes its rows, in place of a two-dimensional array.

It calls the struct's method `load_row(index)`, and evaluates to its field `row`, which the next
indexing of that struct overwrites.
"""

import operator
from typing import Any

from numba.core import types
from numba.extending import lower_builtin, type_callable

from watchlearn_server.jit.layout import StructType, read_field


@type_callable(operator.getitem)  # type: ignore[untyped-decorator]
def _type_row(context: Any) -> Any:
    def get_type(struct: Any, index: Any) -> Any:
        has_rows = isinstance(struct, StructType) and hasattr(struct.cls, "load_row")
        return struct.fields["row"][1] if has_rows and isinstance(index, types.Integer) else None

    return get_type


@lower_builtin(operator.getitem, StructType, types.Integer)  # type: ignore[untyped-decorator]
def _get_row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    owner, typing = signature.args[0], context.typing_context
    method = typing.resolve_value_type(owner.cls.load_row)
    call = context.get_function(method, method.get_call_type(typing, signature.args, {}))
    context.add_linking_libs(getattr(call, "libs", ()))
    call(builder, args)
    return read_field(context, builder, args[0], *owner.fields["row"])
