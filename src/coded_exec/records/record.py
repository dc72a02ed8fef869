"""The record of a job, and of each attempt in it."""

from dataclasses import dataclass, fields
from typing import Any, Literal

import msgspec

VERSION = 1  # the version of the log's format in which a job's record last changed

JobOutcome = Literal["done", "timeout", "failed", "cancelled"]
AttemptOutcome = Literal["done", "stopped", "failed"]


class Attempt(msgspec.Struct, frozen=True, gc=False):
    """One worker's attempt at one chunk of one task. Times are seconds from the job's first send.

    A "stopped" attempt is censored: `end - start` is only a lower bound on how long it would have taken.
    """

    task: int
    chunk: int
    worker: int
    node: str
    size: float
    start: float
    end: float
    outcome: AttemptOutcome


@dataclass(frozen=True, kw_only=True)
class Record:
    """What happened in one job, on a cluster or in the simulator. docs/log.md describes each field."""

    version: int = VERSION
    kind: Literal["product", "sum", "map", "probe"] = "product"
    run: str = ""
    name: str = ""
    job: int = 0
    direction: Literal["forward", "transpose"] | None = None
    shape: tuple[int, ...] | None = None
    transport: str
    n: int
    k: int
    chunks: int = 1
    code: str | None
    generator: list[list[float]] | None = None
    policy: dict[str, Any]
    stragglers: dict[str, Any] | None
    seed: int | None
    arrived: float
    waited: float
    elapsed: float
    decoding: float = 0.0
    error_bound: float | None = None
    outcome: JobOutcome = "done"
    error: str | None = None
    used: tuple[int, ...]
    drawn: tuple[float, ...] | None
    limit: float | None
    attempts: tuple[Attempt, ...]

    @property
    def started(self) -> tuple[int, ...]:
        """The tasks that were started."""
        return tuple(sorted({attempt.task for attempt in self.attempts}))

    @property
    def busy(self) -> float:
        """The workers' total busy time."""
        return sum(attempt.end - attempt.start for attempt in self.attempts)

    @property
    def response(self) -> float:
        """Time in the queue plus time in service."""
        return self.waited + self.elapsed


class RecordTemplate:
    """The fields that a series of records share. A field that is never given has its default, or else is None."""

    def __init__(self, **shared: object) -> None:
        self._shared = {field.name: getattr(Record, field.name, None) for field in fields(Record)} | shared

    def record(self, **own: object) -> Record:
        # This goes round the frozen dataclass's __init__, which would be a thirtieth of a small job's time.
        record = object.__new__(Record)
        record.__dict__.update(self._shared, **own)
        return record
