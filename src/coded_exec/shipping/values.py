"""The arguments and results of a sum: arrays and numbers, nested in tuples, lists and dicts.

A value travels as one array of bytes, so that nothing need be unpickled. That holds the length of a description, the
description as MessagePack, and then the bytes of each of the value's arrays.

The workers and the driver add values with the same code, and a value keeps its exact type on the way. So the bits of
a sum do not depend on where an addition is made.
"""

import functools
import struct
from typing import Any

import msgspec
import numpy as np

from ..buffers import MAX_ARRAY_BYTES, Array, BufferList

_LENGTH = struct.Struct("<Q")
_LENGTH_BYTES = _LENGTH.size
# Each array starts at a multiple of this many bytes. The padding after `size` bytes is `-size % _ALIGNMENT`.
_ALIGNMENT = 64
_PADDING = [bytes(-size % _ALIGNMENT) for size in range(_ALIGNMENT)]  # indexed by `size % _ALIGNMENT`
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
_PLAIN = (float, bool, str, bytes, type(None))  # MessagePack carries these as they are.
_NUMBERS = (float, int, complex, np.number, np.bool_)
_CONTAINERS: dict[str, type] = {"tuple": tuple, "list": list}
_ALLOWED = "arrays and numbers, or tuples, lists and dicts of them"


def pack(value: object) -> Array:
    return pack_buffers(value).joined()


def pack_buffers(value: object) -> BufferList:
    """Like `pack`, but the buffers are not joined, so the value's contiguous arrays are not copied."""
    arrays: list[Array] = []
    description = _encode(_describe(value, arrays))
    size = _LENGTH_BYTES + len(description)
    buffers: list[bytes | Array] = [_LENGTH.pack(len(description)), description, _PADDING[size % _ALIGNMENT]]
    size += -size % _ALIGNMENT
    for array in arrays:
        size += array.nbytes + -array.nbytes % _ALIGNMENT
        if size > MAX_ARRAY_BYTES:
            raise ValueError("it passes the limit of 4 GiB")
        # Arrays of dates and durations do not export a buffer.
        plain = array.flags.c_contiguous and array.dtype.kind not in "mM"
        buffers += array if plain else array.tobytes(), _PADDING[array.nbytes % _ALIGNMENT]
    return BufferList(buffers, size)


def unpack(packed: Array) -> Any:
    """The inverse of `pack`. The value's arrays are views of `packed`."""
    data = packed.data
    end = _LENGTH_BYTES + _LENGTH.unpack_from(data)[0]
    return _build(_decode(data[_LENGTH_BYTES:end]), packed, [end + -end % _ALIGNMENT])


def _describe(value: Any, arrays: list[Array]) -> object:
    """Returns a plain value, or a list that starts with the name of a type. Arrays are appended to `arrays`."""
    kind = type(value)
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        if value.dtype.kind not in "biufcSUmM":
            raise TypeError(f"an array of dtype {value.dtype} cannot travel. Only {_ALLOWED} can")
        arrays.append(np.asarray(value))
        return ["scalar" if isinstance(value, np.generic) else "array", value.dtype.str, value.shape]
    if kind in _PLAIN:
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else ["int", hex(value)]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if isinstance(value, dict):
        return ["dict", *(_describe(entry, arrays) for pair in value.items() for entry in pair)]
    if isinstance(value, tuple | list):
        container = "tuple" if isinstance(value, tuple) else "list"
        return [container, *[_describe(entry, arrays) for entry in value]]
    raise _unsupported(value)


def _build(description: object, packed: Array, offset: list[int]) -> object:
    """The inverse of `_describe`. `offset[0]` is where the next array starts, and is moved past each one."""
    if type(description) is not list:
        return description
    kind, *rest = description
    if kind == "array" or kind == "scalar":
        array = np.ndarray(rest[1], _dtype(rest[0]), packed, offset[0])
        offset[0] += array.nbytes + -array.nbytes % _ALIGNMENT
        return array if kind == "array" else array[()]
    if kind in ("int", "complex"):
        return int(rest[0], 16) if kind == "int" else complex(*rest)
    entries = [_build(entry, packed, offset) for entry in rest]
    if kind == "dict":
        return dict(zip(entries[::2], entries[1::2], strict=True))
    return _CONTAINERS[kind](entries)


@functools.lru_cache(64)
def _dtype(name: str) -> np.dtype[np.generic]:
    if (dtype := np.dtype(name)).hasobject:  # The received bytes would be taken for pointers.
        raise ValueError("malformed value")
    return dtype


def _unsupported(value: object) -> TypeError:
    ways = [name for name in ("to_numpy", "toarray", "numpy", "filled") if hasattr(value, name)]
    remedy = f"Convert it with .{ways[0]}()" if ways else "Convert it, as with numpy.asarray"
    return TypeError(f"it holds a {type(value).__name__}, but only {_ALLOWED} can travel. {remedy}")


def summand(value: Any, copy: bool) -> Any:
    """Checks that a value can be added, and returns it as a running total: writable, and in wide enough dtypes.

    With `copy`, the total shares no memory with the value.
    """
    if type(value) in (np.ndarray, np.memmap):
        if value.dtype.kind not in "biufc":
            raise TypeError(f"an array of dtype {value.dtype} cannot be added")
        return np.array(value, _wide(value.dtype), copy=copy or not value.flags.writeable or None, order="C")
    if isinstance(value, _NUMBERS):
        if isinstance(value, np.generic):
            return _wide(value.dtype).type(value)
        return int(value) if isinstance(value, int) else value
    if isinstance(value, dict):
        return {key: summand(entry, copy) for key, entry in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)([summand(entry, copy) for entry in value])
    if value is None or isinstance(value, str | bytes):
        raise TypeError(f"{value!r:.40} cannot be added. A sum is of {_ALLOWED}")
    raise _unsupported(value)


@functools.lru_cache(64)
def _wide(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """The dtype in which values of this one are added up."""
    if dtype.kind in "biu" and dtype.itemsize < 8:
        return np.dtype(np.int64)
    return np.dtype(np.float32) if dtype == np.float16 else dtype.newbyteorder("=")


def add(total: Any, value: Any) -> Any:
    """Returns the sum. `total` must come from `summand` or `add`, and may be changed in place. `value` is only read."""
    if type(total) is type(value) is np.ndarray and total.shape == value.shape and total.dtype == value.dtype:
        if total.dtype.kind in "fc":
            total += value
            return total
    elif isinstance(total, dict) and isinstance(value, dict):
        if odd := total.keys() ^ value.keys():
            raise ValueError(f"only one of them has the key {next(iter(odd))!r}")
        return {key: add(entry, value[key]) for key, entry in total.items()}
    elif isinstance(total, tuple | list) and isinstance(value, type(total)):
        if len(total) != len(value):
            raise ValueError(f"it has {len(value)} entries, not {len(total)}")
        return type(total)([add(*pair) for pair in zip(total, value, strict=True)])
    value = summand(value, copy=False)
    if isinstance(total, dict | tuple | list) or isinstance(value, dict | tuple | list):
        raise TypeError(f"it is a {type(value).__name__}, not a {type(total).__name__}")
    if type(total) in _NUMBERS and type(value) in _NUMBERS:  # Python's own numbers
        return total + value
    if np.shape(total) != np.shape(value):
        raise ValueError(f"it has shape {np.shape(value)}, not {np.shape(total)}")
    if all(type(each) is int or np.asarray(each).dtype.kind in "iu" for each in (total, value)):
        return _add_integers(total, value)
    return total + value


def _add_integers(first: Any, second: Any) -> Array:
    """Adds in 64 bits, and raises where NumPy would silently wrap around."""
    unsigned = all(getattr(each, "dtype", None) == np.uint64 for each in (first, second))
    remedy = "Return floats, or Python's integers"
    if not unsigned and any(np.any(each >= 2**63) or np.any(each < -(2**63)) for each in (first, second)):
        raise OverflowError(f"one of them does not fit int64. {remedy}")
    a, b = (np.asarray(each, np.uint64 if unsigned else np.int64) for each in (first, second))
    total = np.add(a, b)
    # A signed sum has overflowed if its sign differs from that of both terms.
    if np.any(total < a if unsigned else (a ^ total) & (b ^ total) < 0):
        raise OverflowError(f"the sum overflows {total.dtype}. {remedy}")
    return total


def accumulate(total: object, value: object, part: int, copy: bool) -> Any:
    """Adds `value` to a total that is None at first. An error names `part`, the first part that the value covers."""
    try:
        if total is None:
            return summand(value, copy)
        return add(total, value)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(
            f"the result of part {part} cannot be added{' to that of the parts before it' * (total is not None)}: "
            f"{error}."
        ) from None
