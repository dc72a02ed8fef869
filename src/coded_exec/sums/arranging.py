"""Lays a scattering's parts on the workers of a placement, at first and after each change."""

import secrets
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..codes.replicated import ReplicatedParts
from ..engine.context import Context
from ..engine.layouts import Arrangement, ResidentLayout
from ..scheduling.placement import Placement
from .fingerprints import Fingerprints
from .parts_kernel import FunctionRecipe, PartsRecipe, StoredPart


@dataclass
class Arranger:
    """It keeps the parts' references, by which a new holder fetches them from any node that has them."""

    stored: dict[int, StoredPart]
    sizes: list[int]  # of the parts, in bytes
    tolerate: int  # as the user asked, which may be more than there are workers for
    loader: FunctionRecipe | None
    imports: set[str]
    fingerprints: Fingerprints = field(default_factory=dict)
    # A worker recognizes by this the parts that it has already.
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    def arranged(self, code: ReplicatedParts) -> Arrangement:
        starts = frozenset(code.bundle_starts)
        recipes = {}
        for worker in code.workers:
            held = code.held[worker]
            parts, opening = [self.stored[number] for number in held], starts.intersection(held)
            recipes[worker] = PartsRecipe(
                self.token, parts, opening, self.loader, self.fingerprints, self.imports
            )
        return Arrangement(code, recipes, bytes_each(code, self.sizes))

    def __call__(self, context: Context, layout: ResidentLayout, placement: Placement) -> Arrangement | None:
        old = layout.code
        assert isinstance(old, ReplicatedParts)
        code = old.moved_to(placement.workers, placement.hosts, self.tolerate)
        if (list(code.workers), code.held, code.own) == (list(old.workers), old.held, old.own):
            return None
        # A worker holds a part that it keeps only once, so only what it gains must fit.
        gained = (arranged := self.arranged(code)).nbytes - layout.nbytes
        context.check_fit(
            gained, f"parts do not fit in memory: on {code.n} workers", "Lower tolerate=", placement
        )
        return arranged


def bytes_each(code: ReplicatedParts, sizes: list[int]) -> float:
    """The bytes for each worker on the fullest node. Its workers share one copy of a part, in its object store."""
    held: dict[str, set[int]] = defaultdict(set)
    for node, worker in zip(code.hosts, code.workers, strict=True):
        held[node].update(code.held[worker])
    return max(sum(sizes[part] for part in held[node]) / count for node, count in Counter(code.hosts).items())
