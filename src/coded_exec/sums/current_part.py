"""`this_part()`: what a function can learn of the part that it is running on."""

import hashlib
import numbers
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from ..errors import CodedExecError


@dataclass(frozen=True)
class PartInfo:
    """`index` is the part's number. `rows` are the rows of the whole that it holds, or None if that is unknown."""

    index: int
    rows: slice | None

    def rng(self, *keys: int | str) -> np.random.Generator:
        """A generator that depends only on the part's index and the keys, such as a seed and a step.

        So every worker that runs the part draws the same numbers, and every part draws different ones.
        """
        if not all(isinstance(key, numbers.Integral | str) for key in keys):
            raise TypeError(f"the keys of rng must be whole numbers or text, not {keys!r:.60}")
        # NumPy's own seeding takes no text or negative number, and does not tell (1,) from (1, 0).
        text = ascii([self.index, *(str(key) if isinstance(key, str) else int(key) for key in keys)])
        return np.random.default_rng(int.from_bytes(hashlib.sha256(text.encode()).digest()))


running_part: ContextVar[PartInfo | None] = ContextVar("running_part", default=None)


def this_part() -> PartInfo:
    """The part that the calling function, or `load`, was given. It has `.index`, `.rows` and `.rng(*keys)`."""
    if (part := running_part.get()) is None:
        raise CodedExecError(
            "this_part() works only inside a function that runs on scattered data, or inside load=, and on its thread."
        )
    return part
