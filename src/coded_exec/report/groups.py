"""Sorts a log's records into settings: jobs that are alike, and so can be averaged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from ..planning.task_runs import adaptive
from ..records import Record
from .summary import Summary, summarise


@dataclass(frozen=True, eq=False)
class Setting:
    """Plots name a setting by its `number`, so that no text from a log reaches Matplotlib.

    Settings of one `family` differ only in k and in the injected unit of time.
    """

    number: int
    family: int
    records: Sequence[Record]

    @property
    def first(self) -> Record:
        return self.records[0]

    @cached_property
    def done(self) -> list[Record]:
        return [record for record in self.records if record.outcome == "done"]

    @cached_property
    def summary(self) -> Summary | None:
        return summarise(self.done) if self.done else None

    @property
    def unit(self) -> float:
        unit = (self.first.stragglers or {}).get("unit")
        return unit if isinstance(unit, float) and unit > 0 else 1.0

    @property
    def wait(self) -> float:
        return float(np.mean([record.waited for record in self.records]))

    @property
    def what(self) -> str:
        job = self.first
        if job.kind == "map":
            parts = [f"map of {job.k:,} items"]
        elif job.kind == "sum":
            parts = [f"sum over {(job.shape or (0,))[0]:,} parts", redundancy(job)]
        else:
            parts = [" × ".join(map(str, job.shape or ())), job.code or ""]
            parts += ["probe"] * (job.kind == "probe") + ["transposed"] * (job.direction == "transpose")
            parts += (
                [f"no k, {redundancy(job)}"] if adaptive(job) else [f"{job.chunks} chunks"] * (job.chunks > 1)
            )
        parts += [f"{job.transport} transport"] * (job.transport != "direct" and job.kind != "map")
        if job.policy.get("name") == "never":
            parts.append("no backups")
        elif job.policy.get("name") not in ("immediately", "adaptive") or job.kind == "map":
            parts.append(f"backups: {_words(job.policy)}")
        return ", ".join(filter(None, parts))

    @property
    def injection(self) -> str:
        injected = self.first.stragglers
        if not injected:
            return "none"
        if isinstance(model := injected.get("model"), dict):
            law, scaling, delta = (_words(model.get(key)) for key in ("distribution", "scaling", "delta"))
            return f"{law}, {scaling} scaling, delta={delta}"
        if isinstance(seconds := injected.get("seconds"), dict):
            return ", ".join(f"worker {worker} takes {_words(time)} s" for worker, time in seconds.items())
        return _words(injected)


def redundancy(job: Record) -> str:
    """The argument that set it, if any."""
    return "" if job.kind == "map" else f"tolerate = {job.n - job.k}" if adaptive(job) else f"k = {job.k}"


def _words(value: Any, depth: int = 2) -> str:
    if isinstance(value, dict) and depth:
        names = {key: "" if key in ("name", "kind") else f"{key}=" for key in value}
        return " ".join(names[key] + _words(inner, depth - 1) for key, inner in value.items())
    if isinstance(value, dict | list):
        return f"({len(value):,} values)"
    return f"{value:g}" if isinstance(value, float) else str(value)


def settings_of(records: Sequence[Record]) -> list[Setting]:
    """In order of first appearance. Runs and seeds are pooled."""
    encoded: dict[int, bytes] = {}

    def text(value: Any) -> bytes:
        """Records share their bulky values, such as a trace, so each is encoded once."""
        if id(value) not in encoded:
            unitless = value | {"unit": None} if isinstance(value, dict) else value
            encoded[id(value)] = msgspec.json.encode(unitless)
        return encoded[id(value)]

    families: dict[tuple[Any, ...], int] = {}
    groups = defaultdict(list)
    for job in records:
        chunks = 0 if adaptive(job) else job.chunks  # with no k, they follow from tolerate
        plain = job.kind, job.name, job.direction, job.shape, job.transport, job.n, chunks, job.code
        key = *plain, text(job.generator), text(job.policy), text(job.stragglers)
        unit = str((job.stragglers or {}).get("unit"))
        groups[families.setdefault(key, len(families)), job.k, unit].append(job)
    return [Setting(number, key[0], jobs) for number, (key, jobs) in enumerate(groups.items(), 1)]
