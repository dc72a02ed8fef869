"""Takes the arrays and tensors out of a result, so that a chain can add them as bytes, and puts the total's back.

What is left, the *rest*, has None in their places. It is small, such as a loss and some counts, and goes to the driver
to be added as any result is. The arrays lie end to end, the widest dtype first, so that each is aligned with no
padding. A list of their places, dtypes and shapes follows them, and then that list's length. Two results have the same
*form* if their lists are equal.
"""

import hashlib
import importlib
import itertools
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..buffers import Array
from ..channel.hub import Span
from ..shipping import kinds

_LENGTH_BYTES = 8
# The dtypes that a running total can have, and which NumPy and PyTorch add to the same bits.
_TENSOR_DTYPES = "torch.float32", "torch.float64", "torch.int64"
_ARRAY_DTYPES = {*map(np.dtype, ("f4", "f8", "c8", "c16", "i8", "u8"))}


class SplitResult(NamedTuple):
    rest: object
    content: Array  # bytes
    spans: list[Span]
    form: bytes


def split(total: object, least: int) -> SplitResult | None:
    """Returns None if the total's arrays have fewer than `least` bytes."""
    found: list[tuple[str, Array, bool]] = []

    def take(place: str, value: Any) -> object:
        if type(value) is np.ndarray and value.ndim and value.dtype in _ARRAY_DTYPES:
            found.append((place, value, False))
        elif _is_plain_tensor(value):
            found.append((place, value.resolve_neg().numpy(), True))
        else:
            return value
        return None

    rest = kinds.replaced(total, take)
    if sum(array.nbytes for _, array, _ in found) < least:
        return None
    found.sort(key=lambda each: (-each[1].itemsize, each[1].dtype.str, each[0]))
    listed = msgspec.msgpack.encode(
        [(place, a.dtype.str, a.shape, is_tensor) for place, a, is_tensor in found]
    )
    trailer = np.frombuffer(listed + len(listed).to_bytes(_LENGTH_BYTES), np.uint8)
    content = np.concatenate([*(np.ravel(array).view(np.uint8) for _, array, _ in found), trailer])
    spans, start = [], 0
    for dtype, arrays in itertools.groupby((array for _, array, _ in found), lambda array: array.dtype):
        spans.append(Span(start, start := start + sum(array.nbytes for array in arrays), dtype))
    return SplitResult(rest, content, spans, hashlib.sha256(listed).digest())


def joined(rest: object, content: Array) -> object:
    """The total, whose arrays are views of `content`."""
    length = int.from_bytes(content[-_LENGTH_BYTES:].tobytes())
    listed = msgspec.msgpack.decode(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES].data)
    known, arrays, offset = {dtype.str: dtype for dtype in _ARRAY_DTYPES}, {}, 0
    for place, dtype, shape, is_tensor in listed:
        array = np.ndarray(shape, known[dtype], content, offset)
        arrays[place] = importlib.import_module("torch").from_numpy(array) if is_tensor else array
        offset += array.nbytes
    return kinds.replaced(rest, arrays.get)


def _is_plain_tensor(value: Any) -> bool:
    if not isinstance(kinds.kind_of(type(value)), kinds.Tensor):
        return False
    torch = importlib.import_module("torch")
    dense = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return dense and value.ndim > 0 and str(value.dtype) in _TENSOR_DTYPES
