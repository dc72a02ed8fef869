"""One self-contained HTML page from a log's records. Its size is bounded, whatever the log's."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from ..records import Event, Record
from ..records.events import TROUBLE
from ..records.status import duration
from . import plots
from .groups import JobGroup, job_groups, milliseconds, redundancy
from .standings import standings
from .story import event_axis, summary, utc
from .timeline import timeline, work

# These limits bound the page's size. Where there is more, it shows the largest, the slowest or the commonest.
MAX_GROUPS = 500  # rows of the main table
MAX_SWEEPS = 6  # plots against k
MAX_TAILS = 8  # curves in a plot of tails
MAX_TIMELINES = 5
MAX_ERRORS = 20
MAX_WORKERS = 64  # rows in a table of workers or of nodes
MAX_TEXT = 300  # characters of any text from the log


def page(records: Sequence[Record], title: str, events: Sequence[Event] = ()) -> str:
    groups = job_groups(records)
    listed = _largest(groups, MAX_GROUPS)
    numbers = {id(record): group.number for group in groups for record in group.records}
    slowest = heapq.nlargest(MAX_TIMELINES, records, key=lambda record: record.elapsed)
    sweeps, tailed = _sweeps(listed), _largest(listed, MAX_TAILS)
    unfinished = Counter((r.name, r.outcome, r.error or "") for r in records if r.outcome != "done")
    workers, nodes = standings(records)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "ms": milliseconds,
        "count": "{:,}".format,
        "text": _text,
        "redundancy": redundancy,
        "work": work,
        "utc": utc,
        "duration": duration,
    }
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        title=title,
        summary=summary(records, events, workers),
        axis=event_axis(records, events),
        all_events=len(events),
        trouble=TROUBLE,
        has_theory=any(group.done and group.theory is not None for group in listed),
        has_limits=any(group.done and group.limit is not None for group in listed),
        injected=any(group.first.stragglers for group in listed),
        jobs=len(records),
        runs=len({record.run for record in records}),
        all_groups=len(groups),
        groups=listed,
        against_theory=plots.against_theory(listed),
        all_sweeps=len(sweeps),
        sweeps=[(sweep, plots.against_k(sweep)) for sweep in sweeps[:MAX_SWEEPS]],
        tailed=tailed,
        job_tails=plots.job_tails(tailed),
        item_tails=plots.item_tails(_largest([s for s in listed if s.first.kind == "map"], MAX_TAILS)),
        slowest=[(record, numbers[id(record)], timeline(record)) for record in slowest],
        unfinished=unfinished.total(),
        errors=unfinished.most_common(MAX_ERRORS),
        all_errors=len(unfinished),
        workers=workers,
        nodes=nodes,
        max_workers=MAX_WORKERS,
    )


def _largest(groups: Sequence[JobGroup], count: int) -> list[JobGroup]:
    """The `count` groups with the most jobs, in their first order."""
    chosen = heapq.nlargest(count, groups, key=lambda group: len(group.records))
    return sorted(chosen, key=lambda group: group.number)


def _sweeps(groups: Sequence[JobGroup]) -> list[list[JobGroup]]:
    """The sets of groups that differ in k, those with the most jobs first."""
    by_sweep = defaultdict(list)
    for group in groups:
        if group.done:
            by_sweep[group.sweep].append(group)
    sweeps = [sweep for sweep in by_sweep.values() if len({group.first.k for group in sweep}) > 1]
    return sorted(sweeps, key=lambda sweep: -sum(len(group.done) for group in sweep))


def _text(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}…"
