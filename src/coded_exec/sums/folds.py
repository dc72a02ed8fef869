"""The ways in which the results of a job's parts come together. Workers and the driver fold with the same code."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from ..shipping import kinds, values
from ..shipping.exceptions import add_note

# Takes a total, which is `kinds.NOTHING` at first, a value, and the first part that the value covers.
Fold = Callable[[Any, Any, int], Any]


class Mode(IntEnum):
    """What a worker does with its results."""

    ADD = 0
    COMBINE = 1  # with the user's function
    LIST = 2
    KEEP = 3  # as the parts of new data, and replies only with their sizes


def combining(combine: Callable[[Any, Any], Any], secret: bytes) -> Fold:
    """The fold of `reduce`.

    A value may reach `combine` straight from the function or by way of the channel, and `combine` may change its
    arguments. So it always gets writable copies that have been packed and unpacked, and cannot tell who answered.
    """

    def fold(total: Any, value: Any, part: int) -> Any:
        value = values.unpack(values.pack_result(value, secret, part).joined().copy(), secret)
        try:
            return value if total is kinds.NOTHING else combine(total, value)
        except BaseException as error:
            add_note(error, f"This came from combining the result of part {part} with those before it.")
            raise

    return fold
