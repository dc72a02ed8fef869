"""The plot of a plan: how the fits follow the measured tail, and what each strategy would take."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from ..planning.candidates import Candidate
from ..planning.naming import title
from ..planning.strategy import MDS
from ..planning.summary import Summary

_COLOURS = {"exponential": "#0072B2", "pareto": "#D55E00", "weibull": "#009E73", "bimodal": "#CC79A7"}


def figure(summary: Summary) -> Figure:
    drawing = Figure(figsize=(12, 4.6), layout="constrained")
    left, right = drawing.subplots(1, 2)
    _tail(left, summary)
    (_each_k if summary.each_k else _bars)(right, summary)
    drawing.suptitle(f"{_title(summary.main.choice).capitalize()}, on {summary.main.goal.workers} workers")
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return drawing


def _title(candidate: Candidate) -> str:
    return title(candidate.setting, candidate.goal.workers)


def _plain_log(axes: Axes, which: str, low: float, high: float) -> None:
    """Gives the "x" or the "y" axis a log scale with ordinary numbers, if its values span enough to need one."""
    if not high > 4 * low > 0:
        return
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _tail(axes: Axes, summary: Summary) -> None:
    """The measured survival curve and each fit's. A fit that is not good is dashed."""
    (times, survival), grid, curves = summary.tail()
    used = {summary.main.estimate.family: " (used)"}
    label = "measured" + used.get("empirical", "")
    axes.step([grid[0], *times], [1, *survival], where="post", color="black", lw=2, label=label)
    for fit in summary.main.estimate.fits:
        family = fit.model.family
        label = f"{family}, tail error {fit.tail_error:+z.0%}{used.get(family, '')}"
        axes.plot(grid, curves[family], "-" if fit.good else "--", color=_COLOURS[family], label=label)
    _plain_log(axes, "x", grid[0], grid[-1])
    axes.set(xlabel="a task's time (s)", ylabel="share of tasks still running", yscale="log")
    axes.set(xlim=(grid[0], grid[-1]), ylim=(survival[survival > 0].min(initial=1) / 5, 1.3))
    axes.legend(fontsize=9)


def _each_k(axes: Axes, summary: Summary) -> None:
    """A plain code's time against k, with a marker for the best of each other strategy."""
    choice = summary.main.choice
    curve = [candidate for candidate in summary.each_k if candidate.time < math.inf]
    if curve:
        marker = "o" if len(curve) <= 40 else ""
        axes.plot([c.k for c in curve], [c.time for c in curve], marker=marker, ms=4, label="coding at once")
    rivals = [c for c in summary.runners_up if c.strategy is not MDS and c.time < math.inf][:5]
    for rival, marker in zip(rivals, "s^vDP", strict=False):
        axes.plot(rival.k, rival.time, marker, label=_title(rival))
    axes.plot(choice.k, choice.time, "*", color="black", ms=15, label=f"chosen: {_title(choice)}")
    times = [candidate.time for candidate in (choice, *curve, *rivals)]
    _plain_log(axes, "y", min(times), max(times))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="k", ylabel=f"{choice.goal.aim} of a job's time (s)")
    axes.legend(fontsize=9)


def _bars(axes: Axes, summary: Summary) -> None:
    """A bar for the choice and for each runner-up, where there is no range of k to draw."""
    shown = [c for c in (summary.main.choice, *summary.runners_up) if c.time < math.inf]
    colours = ["#0072B2"] + ["#999999"] * len(shown)
    axes.barh([_title(c) for c in shown], [c.time for c in shown], color=colours)
    axes.invert_yaxis()
    axes.set_xlabel(f"{summary.main.goal.aim} of a job's time (s)")
