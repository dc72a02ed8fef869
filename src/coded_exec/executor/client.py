"""What a cluster or an executor remembers of the functions that it has run, and the terms of each new call."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ..errors import time_limit, whole
from ..models.stragglers import Stragglers, checked_stragglers
from ..records import Recorder
from ..scheduling.policies import Policy, policy
from ..shipping.identity import kind_of
from .history import FunctionHistory
from .record_builder import RecordBuilder

MAX_REMEMBERED = 1024


@dataclass(frozen=True)
class Terms:
    policy: Policy | None
    timeout: float
    retries: int
    stragglers: Stragglers | None


def checked_terms(backup: Any, timeout: Any, retries: Any, stragglers: Any) -> Terms:
    return Terms(
        None if backup is None else policy(backup),
        float("inf") if timeout is None else time_limit("timeout", timeout),
        whole("retries", retries, 0),
        checked_stragglers(stragglers),
    )


@dataclass(eq=False)
class Entry:
    kind: Hashable
    name: str
    history: FunctionHistory
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)  # for single calls
    builder: RecordBuilder | None = None  # that they share


class Catalog:
    def __init__(self, slots: int, recorder: Recorder | None) -> None:
        self.slots, self._recorder = slots, recorder
        self._entries: dict[Hashable, Entry] = {}
        self._lambdas: Counter[str] = Counter()
        self._lock = threading.Lock()

    def entry(self, function: Any, terms: Terms) -> Entry:
        if not callable(function):
            raise TypeError(f"the first argument must be a function, not {function!r}")
        kind, name = kind_of(function)
        with self._lock:
            # Injected times say nothing of the function's own.
            if (entry := self._entries.pop((kind, terms.stragglers), None)) is None:
                entry = Entry(kind, self._distinct(kind, name), FunctionHistory(self.slots))
                if len(self._entries) >= MAX_REMEMBERED:
                    del self._entries[next(iter(self._entries))]
            self._entries[kind, terms.stragglers] = entry
        return entry

    def _distinct(self, kind: Hashable, name: str) -> str:
        """Two lambdas may be on one line."""
        if not name.startswith("lambda at "):
            return name
        for entry in self._entries.values():
            if entry.kind == kind:
                return entry.name
        self._lambdas[name] += 1
        return name if self._lambdas[name] == 1 else f"{name} ({self._lambdas[name]})"

    def builder(self, name: str, terms: Terms, items: int | None = None) -> RecordBuilder | None:
        if self._recorder is None:
            return None
        return RecordBuilder(
            self._recorder,
            items,
            name=name,
            n=self.slots,
            policy=terms.policy.describe() if terms.policy else {"name": "never"},
            stragglers=terms.stragglers.description if terms.stragglers else None,
            seed=terms.stragglers.seed if terms.stragglers else None,
        )

    def fields(self, entry: Entry, terms: Terms, chunk: int | None) -> dict[str, Any]:
        """Those of a `Call` that do not depend on its client."""
        # An injected time is an item's. And a batch may be run again, which with these terms nothing may.
        alone = terms.stragglers or not (terms.policy or terms.retries or chunk)
        return {
            "history": entry.history,
            "need": None,
            "policy": terms.policy,
            "timeout": terms.timeout,
            "retries": terms.retries,
            "chunk": 1 if alone else chunk,
            "kind": entry.kind,
            "injected": _injection(terms.stragglers, self.slots) if terms.stragglers else None,
        }


def _injection(stragglers: Stragglers, n: int) -> Callable[[int, bool, int], float]:
    """Luck belongs to the item, not to the process that happens to be free, so that policies are paired.

    Each n items take the draws of one job, and their copies those of the next, shifted by one worker.
    Only `Stragglers.fixed` is about particular workers, so it goes by the process.
    """

    @lru_cache(256)
    def times(job: int) -> list[float]:
        return stragglers.times(job, n, 1.0)[:, 0].tolist()

    if stragglers.description["kind"] == "fixed":
        return lambda item, copy, worker: times(0)[worker] if worker < n else 0.0
    return lambda item, copy, worker: times(2 * (item // n) + copy)[(item + copy) % n]
