"""Puts the parts of scattered data in Ray's object store, from which their holders fetch them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter

from ..backend.objects import store
from ..codes.replicated import ReplicatedParts
from ..data.parts import Part
from .current_part import PartInfo
from .parts_kernel import StoredPart

# Ray takes most of a millisecond for each object, however small. So small parts that have the same holders share one.
SMALL_BYTES = 16_000
MAX_TOGETHER = 1000


def stored_parts(
    parts: Sequence[Part],
    code: ReplicatedParts,
    homes: Mapping[int, str | None],
    pack: Callable[[object], object],
) -> dict[int, StoredPart]:
    """By number. `homes` has, for each worker, the node that is to store its share."""
    stored = {}
    for worker, node in homes.items():
        share, small = code.held[worker][: code.own[worker]], defaultdict(list)
        for number in share:
            if (part := parts[number]).in_driver and part.nbytes < SMALL_BYTES:
                small[frozenset(code.holders[number])].append(number)
            else:
                stored[number] = StoredPart(PartInfo(number, part.rows), part.stored(node, pack), part.pick)
        for numbers in small.values():
            for first in range(0, len(numbers), MAX_TOGETHER):
                together = numbers[first : first + MAX_TOGETHER]
                reference = store([pack(parts[number].content()) for number in together], node)
                for place, number in enumerate(together):
                    stored[number] = StoredPart(
                        PartInfo(number, parts[number].rows), reference, itemgetter(place)
                    )
    return stored
