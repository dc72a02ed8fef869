"""Resident data as it lies on the workers, and how it comes to lie otherwise. scheduling/placement.py decides when."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..codes.code import Code
from ..records import RecordTemplate
from ..scheduling.forecast import LatencyHistory
from ..scheduling.job import PlacedData
from ..scheduling.placement import Placement
from ..scheduling.policies import Policy
from .kernel import Recipe

MAX_HISTORIES = 64  # kinds of job on one layout whose times are remembered


class Arrangement(NamedTuple):
    """What a product or a sum makes of a placement."""

    code: Code
    recipes: Mapping[int, Recipe]  # by worker
    nbytes: float  # that it takes on each worker
    details: Any = None  # whatever else its jobs need in order to decode


@dataclass(eq=False)
class ResidentLayout:
    """An arrangement that the workers hold under `key`."""

    key: int
    code: Code
    recipes: Mapping[int, Recipe]
    nbytes: float
    details: Any
    template: RecordTemplate
    policy: Policy | None  # With none, spare pieces start when a worker is late.
    # A share here, where a share of the data's first layout is 1. Injected times follow it, so that they stand for the
    # same work on any number of workers.
    share: float = 1.0
    histories: dict[Hashable, LatencyHistory] = field(default_factory=dict)

    def policy_for(self, similar: Hashable) -> Policy | LatencyHistory:
        """Jobs with an equal value of `similar` should take about as long, and so share a history."""
        if (policy := self.policy or self.histories.get(similar)) is None:
            if len(self.histories) >= MAX_HISTORIES:
                self.histories = {}
            policy = self.histories.setdefault(similar, LatencyHistory())
        return policy


class ResidentCopy(PlacedData):
    """A scattering, or one encoded copy of a matrix. The master holds it, so it keeps no cluster or data open."""

    layout: ResidentLayout
    name: str
    # Gives the layout for a placement, or None if the present one will do. It may block. Data with a given k has none.
    relayout: Callable[[Placement], ResidentLayout | None] | None = None


def weak_method(
    method: Callable[..., ResidentLayout | None], *arguments: object
) -> Callable[[Placement], Any]:
    """A `relayout` that does not keep the method's object alive, and does nothing once that has gone."""
    reference = weakref.WeakMethod(method)
    return lambda placement: (alive := reference()) and alive(*arguments, placement)
