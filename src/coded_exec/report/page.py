"""One self-contained HTML page from a log's records. Its size is bounded, whatever the log's."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from ..records import Record
from . import plots
from .groups import Setting, redundancy, settings_of
from .standings import laggards
from .timeline import timeline, work

MAX_SETTINGS = 500
MAX_SWEEPS = 6
MAX_TAILS = 8
MAX_TIMELINES = 5
MAX_ERRORS = 20
MAX_WORKERS = 64
LONGEST_TEXT = 300


def page(records: Sequence[Record], title: str) -> str:
    settings = settings_of(records)
    listed = _largest(settings, MAX_SETTINGS)
    numbers = {id(record): setting.number for setting in settings for record in setting.records}
    slowest = heapq.nlargest(MAX_TIMELINES, records, key=lambda record: record.elapsed)
    sweeps, tailed = _sweeps(listed), _largest(listed, MAX_TAILS)
    unfinished = Counter((r.name, r.outcome, r.error or "") for r in records if r.outcome != "done")
    workers, nodes = laggards(records)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "ms": _ms,
        "count": "{:,}".format,
        "text": _text,
        "redundancy": redundancy,
        "work": work,
    }
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        title=title,
        jobs=len(records),
        runs=len({record.run for record in records}),
        all_settings=len(settings),
        settings=listed,
        against_theory=plots.against_theory(listed),
        all_sweeps=len(sweeps),
        sweeps=[(family, plots.against_k(family)) for family in sweeps[:MAX_SWEEPS]],
        tailed=tailed,
        job_tails=plots.job_tails(tailed),
        item_tails=plots.item_tails(_largest([s for s in listed if s.first.kind == "map"], MAX_TAILS)),
        slowest=[(record, numbers[id(record)], timeline(record)) for record in slowest],
        unfinished=unfinished.total(),
        errors=unfinished.most_common(MAX_ERRORS),
        all_errors=len(unfinished),
        workers=workers,
        nodes=nodes,
        most_workers=MAX_WORKERS,
    )


def _largest(settings: Sequence[Setting], count: int) -> list[Setting]:
    chosen = heapq.nlargest(count, settings, key=lambda setting: len(setting.records))
    return sorted(chosen, key=lambda setting: setting.number)


def _sweeps(settings: Sequence[Setting]) -> list[list[Setting]]:
    """The families that ran at several k, those with the most jobs first."""
    families = defaultdict(list)
    for setting in settings:
        if setting.done:
            families[setting.family].append(setting)
    sweeps = [family for family in families.values() if len({setting.first.k for setting in family}) > 1]
    return sorted(sweeps, key=lambda family: -sum(len(setting.done) for setting in family))


def _ms(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "∞" if seconds == math.inf else "–"
    return f"{seconds * 1e3:,.{2 if abs(seconds) < 0.01 else 1}f}"


def _text(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"
