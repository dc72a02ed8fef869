"""The report's plots, each as the address of an SVG image. They hold numbers and our own words alone."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..planning.task_runs import adaptive
from ..records import Record
from .groups import Setting

TAIL_POINTS = 120


def _axes(xlabel: str, ylabel: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.6), layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _image(axes: Axes) -> str:
    for axis in axes.xaxis, axes.yaxis:
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            if high < 10 * low:
                axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
            else:
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
            axis.set_minor_locator(ticker.NullLocator())
    axes.legend(fontsize=8)
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "coded-exec"}):
        axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def against_theory(settings: Sequence[Setting]) -> str | None:
    rows = [row for setting in settings if (row := setting.summary)]
    points = [(r.theory, r.mean, r.margin) for r in rows if r.theory and r.theory < math.inf and r.mean > 0]
    if not points:
        return None
    theory, mean, margin = 1000 * np.array(points).T
    axes = _axes("theory's mean, ms", "measured mean, ms")
    ends = min(*theory, *mean) / 1.3, max(*theory, *mean) * 1.3
    axes.loglog(ends, ends, color="grey", linewidth=1, label="measured = theory")
    axes.errorbar(
        theory, mean, _finite(margin), fmt="o", ms=4, linewidth=0.8, label="a setting, 95% interval"
    )
    axes.set(xlim=ends, ylim=ends)
    return _image(axes)


def against_k(family: Sequence[Setting]) -> str:
    """Settings with different units of time can be compared only in the model's own."""
    mixed = len({setting.unit for setting in family}) > 1
    rows = [
        [setting.first.k, *np.array([r.mean, r.margin, r.theory, r.limit], float) * scale]
        for setting in sorted(family, key=lambda setting: setting.first.k)
        if (r := setting.summary) and (scale := 1 / setting.unit if mixed else 1000)
    ]
    k, mean, margin, theory, limit = np.array(rows).T
    axes = _axes(
        "n − tolerate" if adaptive(family[0].first) else "k",
        "mean job time, " + ("in the model's unit" if mixed else "ms"),
    )
    if np.isfinite(theory).any():
        axes.plot(k, _finite(theory), color="black", linewidth=1, label="theory")
    if np.isfinite(limit).any():
        axes.plot(k, limit, "_", color="C1", markersize=14, label="the same draws, with no overhead")
    axes.errorbar(k, mean, _finite(margin), fmt="o", markersize=4, label="measured, 95% interval")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(12, integer=True))
    axes.set_ylim(bottom=0)
    return _image(axes)


def job_tails(settings: Sequence[Setting]) -> str | None:
    times = {s.number: [record.elapsed for record in s.records] for s in settings}
    return _tails(times, "job time, ms", "share of jobs that take at least this")


def item_tails(settings: Sequence[Setting]) -> str | None:
    """A map call is one job, so the tail that matters lies within it."""
    maps = [setting for setting in settings if setting.first.kind == "map"]
    times = {s.number: [time for record in s.records for time in _item_times(record)] for s in maps}
    return _tails(
        times, "a map item's time from its first start, ms", "share of items that take at least this"
    )


def _item_times(record: Record) -> list[float]:
    """A batch counts once, with the mean of its items."""
    tries = defaultdict(list)
    for attempt in record.attempts:
        tries[attempt.task].append(attempt)
    return [
        (max(a.end for a in each) - min(a.start for a in each)) / max(each[0].size, 1)
        for each in tries.values()
    ]


def _tails(times: dict[int, list[float]], xlabel: str, ylabel: str) -> str | None:
    axes = _axes(xlabel, ylabel)
    for number, seconds in times.items():
        longest = 1000 * np.sort(seconds)[::-1]
        if count := int((longest > 0).sum()):
            ranks = np.unique(np.geomspace(1, count, TAIL_POINTS).round().astype(int))
            ranks = np.union1d(ranks, np.linspace(1, count, TAIL_POINTS).astype(int))
            style = {"marker": "o", "markersize": 3, "markevery": slice(5)}
            axes.loglog(longest[ranks - 1], ranks / len(longest), "", label=f"setting {number}", **style)
    return _image(axes) if axes.lines else None


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)
