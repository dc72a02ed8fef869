"""A result as a CSV and a PNG."""

import csv
import math
from collections import defaultdict
from dataclasses import astuple, fields
from pathlib import Path

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .estimates import MAX_OVERHEAD
from .results import Panel, Result, Row

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"]
STYLES = {
    "theory": {"linestyle": "-", "linewidth": 1.3},
    "asymptote": {"linestyle": "--", "linewidth": 1},
    "trace": {"linestyle": "-", "linewidth": 1.6},
    "simulated": {"linestyle": "", "marker": "s", "markersize": 3.2},
    "measured": {"linestyle": "", "marker": "o", "markersize": 6},
}
NAMES = {"asymptote": "theory's limit or bound", "measured": "measured on Ray", "trace": "one run on Ray"}
RING = {"linestyle": "", "marker": "D", "markersize": 8.5, "fillstyle": "none", "markeredgewidth": 0.6}


def write_csv(result: Result, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["panel", "x_axis", "y_axis", *(field.name for field in fields(Row))])
        for panel in result.panels:
            for row in panel.rows:
                cells = [f"{cell:.10g}" if isinstance(cell, float) else cell for cell in astuple(row)]
                writer.writerow([panel.title, panel.xlabel, panel.ylabel, *cells])


def write_png(result: Result, title: str, path: Path) -> None:
    panels, rows = result.panels, [row for panel in result.panels for row in panel.rows]
    columns = min(len(panels), 3)
    lines = math.ceil(len(panels) / columns)
    strip = any(row.median_overhead is not None for row in rows)
    size = (
        7.6 if columns == 1 else 4.4 * columns + 1.8,
        (5.4 if strip else 4.6) if lines == 1 else 3.1 * lines,
    )
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    grid = figure.add_gridspec(lines * (1 + strip), columns, height_ratios=[5, 1][: 1 + strip] * lines)
    for index, panel in enumerate(panels):
        line, column = divmod(index, columns)
        axes = figure.add_subplot(grid[line * (1 + strip), column])
        below = figure.add_subplot(grid[2 * line + 1, column], sharex=axes) if strip else None
        after = {row.series for later in panels[index + 1 : index + 2] for row in later.rows}
        _draw(panel, axes, below, legend={row.series for row in panel.rows} not in (after, {""}, set()))
    figure.legend(
        handles=_key(rows), loc="outside lower center", ncols=3 * columns, frameon=False, fontsize=8
    )
    figure.savefig(path, dpi=110)


def _draw(panel: Panel, axes: Axes, below: Axes | None, legend: bool) -> None:
    shown = [row for row in panel.rows if math.isfinite(row.y)]
    colours = {
        name: COLOURS[i % len(COLOURS)] for i, name in enumerate(dict.fromkeys(r.series for r in shown))
    }
    groups = defaultdict(list)
    for row in shown:
        groups[row.series, row.source].append(row)
    values = [row.y for row in shown] or [1]
    logy = min(values) > 0 and (max(values) > 20 * min(values) if panel.logy is None else panel.logy)
    axes.set(
        xscale="log" if panel.logx else "linear", yscale="log" if logy else "linear", ylabel=panel.ylabel
    )
    for (series, source), rows in groups.items():
        _draw_series(axes, below, rows, STYLES[source] | {"color": colours[series]})
    if not logy:
        sound = [row for row in shown if row.source == "measured" and row.margin and row.interval_trusted]
        axes.update_datalim([(row.x, row.y + row.margin) for row in sound])
    axes.margins(0.11 if any(row.setting for row in shown) else 0.05, 0.08)
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # so that a wild interval does not set the scale
    if not logy and max(values) - min(values) < 0.05 * max(values):
        axes.set_ylim(0, 1.2 * max(values))
    axes.set_ylim(*panel.ylim)
    for row in shown:
        if row.margin:
            span = [max(row.y - row.margin, row.y * 1e-9), row.y + row.margin]
            style = {"linestyle": "-" if row.interval_trusted else ":", "color": colours[row.series]}
            axes.plot([row.x] * 2, span, linewidth=1.2 if row.source == "measured" else 0.6, **style)
    if legend:
        handles = [Line2D([], [], color=colour, label=name) for name, colour in colours.items()]
        axes.legend(handles=handles, fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_title(panel.title, fontsize=9.5, parse_math=False)
    axes.grid(alpha=0.2)
    for axis, ticks in (axes.xaxis, panel.xticks), (axes.yaxis, panel.yticks):
        if ticks:
            names = panel.xnames if axis is axes.xaxis else {}
            axis.set_ticks(ticks, [names.get(tick, f"{tick:g}") for tick in ticks])
            axis.set_minor_locator(ticker.NullLocator())
        elif axis.get_scale() == "log" and np.ptp(np.log10(axis.get_view_interval())) < 2.7:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(ticker.NullFormatter())
    (below or axes).set_xlabel(panel.xlabel)
    if below:
        axes.tick_params(labelbottom=False, which="both")
        below.axhline(MAX_OVERHEAD, color="grey", linewidth=0.6)
        below.set_ylim(0, 1.1 * max(MAX_OVERHEAD, *(row.median_overhead or 0 for row in panel.rows)))
        below.set_ylabel("median\noverhead", fontsize=8)
        below.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))


def _draw_series(axes: Axes, below: Axes | None, rows: list[Row], style: dict) -> None:
    def plot(chosen: list[Row], **more) -> None:
        axes.plot([row.x for row in chosen], [row.y for row in chosen], **style | more)

    exact = rows[0].source in ("theory", "asymptote", "trace")
    for number, row in enumerate(rows):
        if row.setting and (exact or (row.source == "simulated" and row.theory is None)):
            text = {"textcoords": "offset points", "fontsize": 7.5, "color": style["color"]}
            offset = (-9, -14) if row.setting == "best" else (5, 4)  # a minimum has room below it
            offset = offset if exact else (-12, -12 if number % 2 else 10)  # these lie close together
            axes.annotate(row.setting, (row.x, row.y), offset, **text)
    if exact:
        plot(rows, marker="+" if len(rows) == 1 else "")
        return
    if rows[0].theory is None:  # no line of theory leads the eye along this series
        plot([row for row in rows if not row.setting], linestyle=":", marker="")
    plot([row for row in rows if row.interval_trusted is not False], zorder=3)
    plot([row for row in rows if row.interval_trusted is False], markerfacecolor="white", zorder=3)
    if rows[0].source == "measured":
        plot([row for row in rows if row.misses_theory_through == "draws"], **RING, color="black")
    if below and (timed := [row for row in rows if row.median_overhead is not None]):
        below.plot([r.x for r in timed], [r.median_overhead for r in timed], **style | {"markersize": 3})


def _key(rows: list[Row]) -> list[Line2D]:
    sources = {row.source for row in rows}
    bars = ", 95% interval" * any(row.margin for row in rows)
    entries = {
        NAMES.get(source, source) + bars * ("marker" in style): style
        for source, style in STYLES.items()
        if source in sources
    }
    if any(row.interval_trusted is False for row in rows):
        entries["hollow: the interval means nothing"] = STYLES["measured"] | {"markerfacecolor": "white"}
    if any(row.misses_theory_through == "draws" for row in rows if row.source == "measured"):
        entries["its draws miss theory: see the CSV"] = RING
    return [Line2D([], [], color="black", label=label, **style) for label, style in entries.items()]
