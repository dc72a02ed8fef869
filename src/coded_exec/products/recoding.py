"""Encodes a matrix with no k again, for other workers.

The matrix itself is not kept, but its shards hold its plain rows, bit for bit. Tasks take them from there and never
from the parity, so a matrix that has moved many times is as accurate as at first. A shard that was lost with its node
is rebuilt by Ray from the matrix's source, as it is for a worker that restarts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from ..backend.objects import run_each
from ..backend.primitives import ObjectRef
from ..codes.encoding import scheme
from ..codes.layout import adaptive_code, default_tolerate
from ..codes.scheme import Codec, Exponents, Scheme
from ..codes.seating import seated
from ..codes.shard import Shard, assemble
from ..codes.survey import Survey
from ..engine.context import Context
from ..engine.layouts import Arrangement, ResidentLayout
from ..scheduling.placement import Placement
from .shard_kernel import ShardRecipe


class Encoding(NamedTuple):
    """What the driver keeps of one layout of a matrix."""

    codec: Codec
    scheme: Scheme
    exponents: list[Exponents]  # for each row part


def arrangement(
    chosen: Scheme, exponents: list[Exponents], shards: list[list[ObjectRef]], workers: Sequence[int]
) -> Arrangement:
    """`shards` has, for each worker in turn, one from each task that encoded some row parts."""
    recipes = dict(zip(workers, map(ShardRecipe, shards), strict=True))
    encoding = Encoding(chosen.codec(exponents), chosen, exponents)
    return Arrangement(seated(chosen.code, workers), recipes, chosen.shard_bytes, encoding)


@dataclass(frozen=True)
class Recoder:
    """`code` and `tolerate` are the user's, and `options` those of `codes.encoding.scheme`."""

    surveys: Sequence[Survey]
    runs: list[int]  # how many row parts each of a worker's stored shards covers
    options: dict[str, Any]
    code: object
    tolerate: int | None

    def __call__(self, context: Context, layout: ResidentLayout, placement: Placement) -> Arrangement | None:
        n, old, was = len(placement.workers), layout.details, layout.code
        default = default_tolerate(n, context.fullest_host(placement)[1])
        tolerate = default if self.tolerate is None else min(self.tolerate, n - 1)
        if tuple(was.workers) == placement.workers and tolerate <= was.n - was.k:
            return None
        new = scheme(adaptive_code(self.code, n, tolerate), self.surveys, **self.options)
        context.check_fit(
            new.shard_bytes, f"shards do not fit in memory: on {n} workers", "Lower tolerate=", placement
        )
        arguments, first = [], 0
        had = [cast(ShardRecipe, layout.recipes[worker]).references for worker in was.workers]
        for run, stored in zip(self.runs, zip(*had, strict=True), strict=True):
            arguments.append((old.scheme, new, first, old.exponents[first : first + run], *stored))
            first += run
        done = sorted(
            run_each(_recode, arguments, context.timeout, n, to=context.homes(placement)), key=lambda t: t[0]
        )
        exponents = [each for _, several, _ in done for each in several]
        shards = [[outputs[seat] for _, _, outputs in done] for seat in range(n)]
        return arrangement(new, exponents, shards, placement.workers)


def _recode(
    old: Scheme, new: Scheme, first: int, exponents: list[Exponents], *shards: Shard
) -> Iterator[object]:
    """A task that yields the exponents of the row parts from number `first` on, and then each worker's new shard."""
    parts = old.plain_parts(shards, range(first, first + len(exponents)))
    found, encoded = zip(*map(new.recode, parts, exponents), strict=True)
    yield found
    yield from map(assemble, zip(*encoded, strict=True))
