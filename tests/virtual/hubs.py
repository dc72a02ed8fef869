"""A model of the hubs and of the network between them, for a chain's orders to act on.

Bytes flow in steps of time, one hop a step, and hops share their hosts' links evenly. TCP is not modelled. A value has
no content, only a *formula*: a hash of the additions that made it, in their order.
"""

import functools
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

from coded_exec.scheduling.chain_plan import ARGUMENT


def fold(formulas):
    return functools.reduce(lambda total, value: hash((total, value)), formulas)


def formula_of(job_id, start, end):
    """Of a run of parts within one bundle."""
    return fold(hash((job_id, part)) for part in range(start, end))


def formula_of_total(job_id, bundle_starts):
    return fold(formula_of(job_id, *ends) for ends in itertools.pairwise(bundle_starts))


@dataclass(eq=False)
class Value:
    size: int
    start: int = 0
    ready: int = 0
    formula: int | None = None
    kept: bool = False
    source: "ModelHub | None" = None


class ModelHub:
    """`report(job, ready)` tells the master. `runs()` says whether its process can send and receive."""

    def __init__(self, network, host, report, runs=lambda: True):
        self.network, self.host, self.report, self.runs = network, host, report, runs
        self.values, self.added = defaultdict(dict), defaultdict(dict)

    def keep(self, job, name, size, formula):
        values = self.values[job]
        others = [other for other, value in values.items() if value.kept and other[0] == name[0]]
        if all(other[1] < name[1] for other in others):
            for other in others:
                del values[other]
            values[name] = Value(size, 0, size, formula, kept=True)

    def route(self, job, origins, size, offset):
        values = self.values[job]
        if ARGUMENT not in origins:
            self.added[job] = {name: terms for name, terms in origins.items() if isinstance(terms, list)}
            for name in [name for name, value in values.items() if not value.kept and name != ARGUMENT]:
                if name not in origins or name in self.added[job]:
                    del values[name]
        for name, source in origins.items():
            if not isinstance(source, list):
                value = values.setdefault(name, Value(size))
                if value.ready < offset:
                    value.start = value.ready = offset
                value.source = source
                self.network.pull(self, job, name, value)

    def free(self, job):
        self.values.pop(job, None)
        self.added.pop(job, None)

    def offer(self, job, name):
        """The first and last valid byte of a value, and its formula."""
        if value := self.values.get(job, {}).get(name):
            return value.start, value.ready, value.formula
        if terms := self.added.get(job, {}).get(name):
            starts, readies, formulas = zip(*(self.offer(job, term) for term in terms), strict=True)
            return max(starts), min(readies), fold(formulas)
        return 0, 0, None

    def tell(self, job):
        names = {*self.values.get(job, ()), *self.added.get(job, ())}
        self.report(job, {name: self.offer(job, name)[1] for name in names})


class ModelNetwork:
    """`after(seconds, action)` is the clock's. Every link has `rate` bytes a second each way, unless `slowed`."""

    def __init__(self, after, rate, step):
        self.after, self.rate, self.step = after, rate, step
        self.slowed = {}  # by host and "in" or "out": a factor
        self.is_walled = False  # whether a firewall keeps workers' hosts apart
        self.carried = Counter()  # bytes, by host and "in" or "out"
        self._pulls = {}

    def pull(self, hub, job, name, value):
        if not self._pulls:
            self.after(self.step, self.flow)
        self._pulls[value] = hub, job, name

    def flow(self):
        moving, users = [], Counter()
        for value, (hub, job, name) in self._pulls.items():
            if (source := value.source) and hub.runs() and source.runs():
                start, ready, formula = source.offer(job, name)
                links = [(source.host, "out"), (hub.host, "in")] if source.host != hub.host else []
                walled = self.is_walled and links and "node 0" not in (source.host, hub.host)
                if start <= value.ready < ready and not walled and hub.values.get(job, {}).get(name) is value:
                    assert value.formula in (None, formula), "one value was made by two orders of addition"
                    value.formula = formula
                    moving.append((value, ready, links))
                    for (
                        link
                    ) in links:  # A hop that is held back elsewhere leaves the rest of this link to others.
                        users[link] += min(
                            1, *(self.slowed.get(each, 1) / self.slowed.get(link, 1) for each in links)
                        )
        for value, ready, links in moving:
            shares = [
                self.rate * self.step * self.slowed.get(link, 1) / max(1, users[link]) for link in links
            ]
            count = min([ready - value.ready, *map(int, shares)])
            value.ready += count
            for link in links:
                self.carried[link] += count
            if value.ready == value.size:
                hub, job, _ = self._pulls[value]
                hub.tell(job)
        self._pulls = {
            value: (hub, job, name)
            for value, (hub, job, name) in self._pulls.items()
            if value.ready < value.size and hub.values.get(job, {}).get(name) is value
        }
        if self._pulls:
            self.after(self.step, self.flow)
