"""The arguments and results of a sum: arrays and numbers, nested in tuples, lists and dicts.

They travel as one run of bytes, a description and then the arrays, so nothing is unpickled. The workers and the
driver add them with the same code, and a value keeps its exact type on the way. So the bits do not depend on where
an addition is made.
"""

import functools
import struct
from typing import Any

import msgspec
import numpy as np

from ..buffers import MAX_ARRAY_BYTES, Array, BufferList

_LENGTH = struct.Struct("<Q")
_PADDING = [bytes(-length % 64) for length in range(64)]
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
_PLAIN = (float, bool, str, bytes, type(None))
_NUMBERS = (float, int, complex, np.number, np.bool_)
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list}
_ALLOWED = "arrays and numbers, or tuples, lists and dicts of them"


def pack(value: Any) -> Array:
    return lay_out(value).joined()


def lay_out(value: Any) -> BufferList:
    """It shares the value's arrays."""
    arrays: list[Array] = []
    description = _encode(_describe(value, arrays))
    runs: list[Any] = [_LENGTH.pack(len(description)), description, _PADDING[len(description) + 8 & 63]]
    size = len(description) + 8 + 63 & -64
    for array in arrays:
        size += array.nbytes + 63 & -64
        if size > MAX_ARRAY_BYTES:
            raise ValueError("it passes the limit of 4 GiB")
        plain = array.flags.c_contiguous and array.dtype.kind not in "mM"  # which have no buffer
        runs += array if plain else array.tobytes(), _PADDING[array.nbytes & 63]
    return BufferList(runs, size)


def unpack(packed: Array) -> Any:
    """Its arrays are views of `packed`."""
    data = packed.data
    end = 8 + _LENGTH.unpack_from(data)[0]
    return _build(_decode(data[8:end]), packed, [end + 63 & -64])


def _describe(value: Any, arrays: list[Array]) -> Any:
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
        return [
            "tuple" if isinstance(value, tuple) else "list",
            *[_describe(entry, arrays) for entry in value],
        ]
    raise _unsupported(value)


def _build(description: Any, packed: Array, at: list[int]) -> Any:
    if type(description) is not list:
        return description
    kind, *rest = description
    if kind == "array" or kind == "scalar":
        array = np.ndarray(rest[1], _dtype(rest[0]), packed, at[0])
        at[0] += array.nbytes + 63 & -64
        return array if kind == "array" else array[()]
    if kind in ("int", "complex"):
        return int(rest[0], 16) if kind == "int" else complex(*rest)
    entries = [_build(entry, packed, at) for entry in rest]
    return (
        dict(zip(entries[::2], entries[1::2], strict=True)) if kind == "dict" else _CONTAINERS[kind](entries)
    )


@functools.lru_cache(64)
def _dtype(name: str) -> np.dtype[Any]:
    if (dtype := np.dtype(name)).hasobject:  # its bytes would be taken for pointers
        raise ValueError("malformed value")
    return dtype


def _unsupported(value: Any) -> TypeError:
    ways = [name for name in ("to_numpy", "toarray", "numpy", "filled") if hasattr(value, name)]
    remedy = f"Convert it with .{ways[0]}()" if ways else "Convert it, as with numpy.asarray"
    return TypeError(f"it holds a {type(value).__name__}, but only {_ALLOWED} can travel. {remedy}")


def summand(value: Any, copy: bool) -> Any:
    """The value as a running total: checked, widened and writable. With `copy` it shares nothing with the original."""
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
def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    narrow = dtype.kind in "biu" and dtype.itemsize < 8
    return (
        np.dtype(np.int64)
        if narrow
        else np.dtype(np.float32)
        if dtype == np.float16
        else dtype.newbyteorder("=")
    )


def add(total: Any, value: Any) -> Any:
    """`total` comes from `summand`, and may be changed in place. `value` is only read."""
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


def _add_integers(first: Any, second: Any) -> Any:
    unsigned = all(getattr(each, "dtype", None) == np.uint64 for each in (first, second))
    remedy = "Return floats, or Python's integers"
    if not unsigned and any(np.any(each >= 2**63) or np.any(each < -(2**63)) for each in (first, second)):
        raise OverflowError(f"one of them does not fit int64. {remedy}")
    a, b = (np.asarray(each, np.uint64 if unsigned else np.int64) for each in (first, second))
    total = np.add(a, b)
    if np.any(total < a if unsigned else (a ^ total) & (b ^ total) < 0):
        raise OverflowError(f"the sum overflows {total.dtype}. {remedy}")
    return total


def accumulate(total: Any, value: Any, part: int, copy: bool) -> Any:
    """Adds the result of a part, or of the parts from it on, to a total that is None at first."""
    try:
        if total is None:
            return summand(value, copy)
        return add(total, value)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(
            f"the result of part {part} cannot be added{' to that of the parts before it' * (total is not None)}: "
            f"{error}."
        ) from None
