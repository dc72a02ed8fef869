"""What the theory predicts for a job that a record describes."""

from functools import lru_cache

import msgspec

from ..codes.layout import LinearCode
from ..models.service import ServiceModel
from ..records import Record
from ..scheduling.policies import After
from .jobs import expected_time


def predicted(record: Record) -> float | None:
    """The mean time in seconds of jobs like this one, with no overhead, or None where there is no formula."""
    injected = record.stragglers
    if record.kind == "map" or not injected or injected.get("kind") != "model":
        return None
    start = record.policy.get("name")
    if start == "adaptive" or (start not in ("immediately", "after") and record.k < record.n):
        return None
    seconds = record.policy.get("seconds", 0)
    job = injected, record.n, record.k, record.code, record.generator, seconds, record.chunks
    # A log repeats a few settings many times. Encoding them gives the cache a hashable key.
    return _predicted(msgspec.json.encode(job))


@lru_cache(maxsize=256)
def _predicted(job: bytes) -> float | None:
    injected, n, k, code, generator, seconds, chunks = msgspec.json.decode(job)
    try:
        model, unit = ServiceModel.from_description(injected["model"]), injected["unit"]
        chosen = code if generator is None else LinearCode(generator)
        return unit * expected_time(model, n, k, chosen, After(seconds / unit), chunks)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        return None  # the job is past the theory's limits, or a later release wrote its record
