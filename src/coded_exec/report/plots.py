"""The page's plots, each as a data: URL of an SVG image, or None if there is nothing to draw.

The only text from the log in them is a curve's name, which Matplotlib is told not to read as a formula.
"""

import base64
import io
import math
import warnings
from collections.abc import Callable, Sequence

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..planning.task_runs import adaptive, attempts_by_task
from ..records import Record
from ..records.status import printable
from .groups import JobGroup, redundancy

TAIL_POINTS = 120  # a tail's curve has this many points spread evenly, and as many crowded towards its end


def _axes(xlabel: str, ylabel: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.6), layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _image(axes: Axes) -> str:
    """Finishes a plot. Log scales get ordinary numbers, and the same data always give the same bytes."""
    for axis in axes.xaxis, axes.yaxis:
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            if high < 10 * low:
                axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
            else:
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
            axis.set_minor_locator(ticker.NullLocator())
    for text in axes.legend(fontsize=8).get_texts():
        text.set(parse_math=False, usetex=False)
    svg = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "coded-exec"}),
        warnings.catch_warnings(),
    ):
        # The browser draws the text, in its fonts.
        warnings.filterwarnings("ignore", "(Glyph|Matplotlib currently)")
        axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def against_theory(groups: Sequence[JobGroup]) -> str | None:
    """Each group's measured mean against the theory's."""
    done = [group for group in groups if group.done]
    points = [(g.theory, g.mean, g.margin) for g in done if g.theory and g.theory < math.inf and g.mean > 0]
    if not points:
        return None
    theory, mean, margin = 1000 * np.array(points).T
    axes = _axes("theory's mean, ms", "measured mean, ms")
    ends = min(*theory, *mean) / 1.3, max(*theory, *mean) * 1.3
    axes.loglog(ends, ends, color="grey", linewidth=1, label="measured = theory")
    label = "a setting, 95% interval"
    axes.errorbar(theory, mean, _finite(margin), fmt="o", ms=4, linewidth=0.8, label=label)
    axes.set(xlim=ends, ylim=ends)
    return _image(axes)


def against_k(sweep: Sequence[JobGroup]) -> str:
    """The mean time against k. If the groups injected different units of time, it is given in the model's unit."""
    mixed = len({group.unit for group in sweep}) > 1
    rows = [
        [g.first.k, *np.array([g.mean, g.margin, g.theory, g.limit], float) * (1 / g.unit if mixed else 1000)]
        for g in sorted(sweep, key=lambda group: group.first.k)
    ]
    k, mean, margin, theory, limit = np.array(rows).T
    unit = "in the model's unit" if mixed else "ms"
    axes = _axes("n − tolerate" if adaptive(sweep[0].first) else "k", f"mean job time, {unit}")
    if np.isfinite(theory).any():
        axes.plot(k, _finite(theory), color="black", linewidth=1, label="theory")
    if np.isfinite(limit).any():
        axes.plot(k, limit, "_", color="C1", markersize=14, label="the same draws, with no overhead")
    axes.errorbar(k, mean, _finite(margin), fmt="o", markersize=4, label="measured, 95% interval")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(12, integer=True))
    axes.set_ylim(bottom=0)
    return _image(axes)


def job_tails(groups: Sequence[JobGroup]) -> str | None:
    return _tails(groups, lambda record: [record.elapsed], "job time", "jobs")


def item_tails(groups: Sequence[JobGroup]) -> str | None:
    """The tail of the items' times in these groups of maps. A whole call is one job, so its tail lies within it."""
    return _tails(groups, _item_times, "a map item's time from its first start", "items")


def _item_times(record: Record) -> list[float]:
    """A batch counts once, with the mean of its items."""
    return [
        (max(a.end for a in each) - min(a.start for a in each)) / max(each[0].size, 1)
        for each in attempts_by_task(record).values()
    ]


def _tails(
    groups: Sequence[JobGroup], times: Callable[[Record], list[float]], xlabel: str, noun: str
) -> str | None:
    """A survival curve for each group, of the `times` of its records."""
    axes = _axes(f"{xlabel}, ms", f"share of {noun} that take at least this")
    for group in groups:
        longest = 1000 * np.sort([time for record in group.records for time in times(record)])[::-1]
        if count := int((longest > 0).sum()):
            ranks = np.unique(np.geomspace(1, count, TAIL_POINTS).round().astype(int))
            ranks = np.union1d(ranks, np.linspace(1, count, TAIL_POINTS).astype(int))
            style = {"marker": "o", "markersize": 3, "markevery": slice(5)}
            axes.loglog(longest[ranks - 1], ranks / len(longest), "", label=_label(group), **style)
    if not axes.lines:
        return None
    axes.set_ylim(top=1.2)
    return _image(axes)


def _label(group: JobGroup) -> str:
    words = printable(group.first.name, 28), redundancy(group.first)
    return f"{group.number}: {', '.join(filter(None, words))}"


def _finite(values: np.ndarray) -> np.ndarray:
    """Turns infinities into NaN, which Matplotlib leaves out."""
    return np.where(np.isfinite(values), values, np.nan)
