"""How compiled code sees a struct: as one pointer to a block of words that describes its fields.

Numba would pass a named tuple by value, field by field, and an agent has hundreds of words. That
makes every call slow to run and slower to compile.
"""

import dataclasses
import functools
import hashlib
import operator
from struct import pack, unpack
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import (
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from watchlearn_server.jit import cache
from watchlearn_server.jit.callbacks import CALLBACK, PythonCallback

_WORD = ir.IntType(64)


class StructType(types.Type):  # type: ignore[misc]
    def __init__(self, cls: type, fields: dict[str, tuple[int, Any]]) -> None:
        self.cls, self.fields = cls, fields  # Each field's first word, and its type.
        digest = hashlib.sha256(
            f"{cache.get_module_fingerprint(cls.__module__)} {fields}".encode()
        ).hexdigest()
        super().__init__(f"{cls.__name__}_{digest[:12]}")


class _ListType(types.Type):  # type: ignore[misc]
    """Structs of one type, in a block of their own: so their count is not in the type."""

    def __init__(self, item: StructType, words: int) -> None:
        self.item, self.words = item, words
        super().__init__(f"ListOf{item.name}")


@register_model(_ListType)
@register_model(StructType)
class _StructModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: StructType) -> None:
        super().__init__(manager, numba_type, _WORD.as_pointer())


@lower_getattr_generic(StructType)  # type: ignore[untyped-decorator]
def _get_field(context: Any, builder: Any, owner: StructType, block: Any, name: str) -> Any:
    return read_field(context, builder, block, *owner.fields[name])


@type_callable(len)  # type: ignore[untyped-decorator]
def _type_len(context: Any) -> Any:
    return lambda structs: types.int64 if isinstance(structs, _ListType) else None


@lower_builtin(len, _ListType)  # type: ignore[untyped-decorator]
def _len(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(args[0])


@type_callable(operator.getitem)  # type: ignore[untyped-decorator]
def _type_item(context: Any) -> Any:
    return lambda structs, index: structs.item if isinstance(structs, _ListType) else None


@lower_builtin(operator.getitem, _ListType, types.Integer)  # type: ignore[untyped-decorator]
def _item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    first = builder.add(builder.mul(index, _WORD(signature.args[0].words)), _WORD(1))
    return builder.gep(args[0], [first])


def read_field(context: Any, builder: Any, block: Any, first: int, numba_type: Any) -> Any:
    address = builder.gep(block, [_WORD(first)])
    if isinstance(numba_type, StructType):
        return address
    value = builder.load(builder.bitcast(address, context.get_value_type(numba_type).as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # A block never changes.
    return value


def append_descriptor(value: Any, words: list[int], blocks: list[Any]) -> Any:
    """Append the words that describe `value`, and return its Numba type.

    The words point into what is added to `blocks`, which the caller must keep alive.
    """
    if isinstance(value, list):
        inner = [len(value)]
        (item,) = {append_descriptor(each, inner, blocks) for each in value}
        blocks.append(np.array(inner, np.int64))
        words.append(blocks[-1].ctypes.data)
        return _ListType(item, (len(inner) - 1) // len(value))
    if isinstance(value, PythonCallback):
        words.append(id(value))
        return CALLBACK
    if dataclasses.is_dataclass(value):  # Metadata, which compiled code cannot read.
        return types.none
    if hasattr(value, "_fields"):
        start = len(words)
        fields = tuple(
            (len(words) - start, append_descriptor(field, words, blocks)) for field in value
        )
        return _get_struct_type(value.__class__, fields)
    if isinstance(value, np.ndarray):
        # As Numba's array struct has them, with no owner: `bind` keeps the array alive.
        words += 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        return _get_array_type(value.dtype, value.ndim, "C" if value.flags.c_contiguous else "A")
    if isinstance(value, np.void):
        words.append(np.frombuffer(value, np.uint8).ctypes.data)
        return _get_array_type(value.dtype, 1, "C").dtype
    if isinstance(value, float):
        words += unpack("q", pack("d", value))
        return types.float64
    if isinstance(value, int):
        words.append(value)
        return types.int64
    raise TypeError(f"a struct cannot hold a {type(value)}")


@functools.cache
def _get_struct_type(cls: Any, fields: tuple[tuple[int, Any], ...]) -> StructType:
    return StructType(cls, dict(zip(cls._fields, fields, strict=True)))


@functools.cache
def _get_array_type(dtype: Any, dimensions: int, layout: str) -> Any:
    return types.Array(numba.from_dtype(dtype), dimensions, layout)
