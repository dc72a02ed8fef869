"""Puts a code on workers whose numbers are not 0 to n − 1, as when one of a cluster's is missing."""

import copy
from collections.abc import Sequence
from typing import TypeVar

from .code import Code

CodeT = TypeVar("CodeT", bound=Code)
T = TypeVar("T")


def seated(code: CodeT, workers: Sequence[int]) -> CodeT:
    """The same code, with `workers[i]` in the place of worker i. A worker that is not among them holds nothing."""
    if list(workers) == list(code.workers):
        return code

    def by_worker(values: Sequence[T], nothing: T) -> list[T]:
        found = dict(zip(workers, values, strict=True))
        return [found.get(worker, nothing) for worker in range(max(workers) + 1)]

    moved = copy.copy(code)
    vars(moved).pop("holders", None)
    vars(moved).update(
        workers=dict.fromkeys(workers).keys(),
        held=by_worker(code.held, ()),
        own=by_worker(code.own, 0),
        originals=tuple(workers[seat] for seat in code.originals),
    )
    return moved
