"""The plot of a plan: how the fits follow the measured tail, and what each strategy would take."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from ..planning.naming import title

_COLOURS = {"exponential": "#0072B2", "pareto": "#D55E00", "weibull": "#009E73", "bimodal": "#CC79A7"}


def figure(plan: dict[str, Any]) -> Figure:
    """Draws `Plan.as_dict()`."""
    drawing = Figure(figsize=(12, 4.6), layout="constrained")
    left, right = drawing.subplots(1, 2)
    _tail(left, plan)
    (_each_k if plan["each_k"] else _bars)(right, plan)
    drawing.suptitle(f"{title(plan).capitalize()}, on {plan['workers']} workers")
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return drawing


def _plain_log(axes: Axes, which: str, low: float, high: float) -> None:
    """A log scale, with ordinary numbers, where the values span enough to need one."""
    if not high > 4 * low > 0:
        return
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _tail(axes: Axes, plan: dict[str, Any]) -> None:
    measured, fitted = plan["tail"]["measured"], plan["tail"]["fitted"]
    used = {plan["family"]: " (used)"}
    times, survival = [fitted["seconds"][0], *measured["seconds"]], [1, *measured["survival"]]
    axes.step(
        times, survival, where="post", color="black", lw=2, label="measured" + used.get("empirical", "")
    )
    for fit in plan["fits"]:
        family = fit["family"]
        label = f"{family}, tail error {fit['tail_error']:+z.0%}{used.get(family, '')}"
        axes.plot(
            fitted["seconds"],
            fitted[family],
            "-" if fit["good"] else "--",
            color=_COLOURS[family],
            label=label,
        )
    _plain_log(axes, "x", fitted["seconds"][0], fitted["seconds"][-1])
    axes.set(
        xlabel="a task's time (s)",
        ylabel="share of tasks still running",
        yscale="log",
        ylim=(min(share for share in survival if share > 0) / 5, 1.3),
        xlim=(fitted["seconds"][0], fitted["seconds"][-1]),
    )
    axes.legend(fontsize=9)


def _each_k(axes: Axes, plan: dict[str, Any]) -> None:
    curve = [(row["k"], row["time"]) for row in plan["each_k"] if row["time"] < math.inf]
    times = [plan["time"], *(time for _, time in curve)]
    if curve:
        axes.plot(
            *zip(*curve, strict=True), marker="o" if len(curve) <= 40 else "", ms=4, label="coding at once"
        )
    plain = ("coding", "splitting", "replication")
    rivals = [o for o in plan["runners_up"] if o["strategy"] not in plain and o["time"] < math.inf]
    for option, marker in zip(rivals, "s^vDP", strict=False):
        axes.plot(option["k"], option["time"], marker, label=title(option))
        times.append(option["time"])
    axes.plot(plan["k"], plan["time"], "*", color="black", ms=15, label=f"chosen: {title(plan)}")
    _plain_log(axes, "y", min(times), max(times))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="k", ylabel=f"{plan['aim']} of a job's time (s)")
    axes.legend(fontsize=9)


def _bars(axes: Axes, plan: dict[str, Any]) -> None:
    shown = [option for option in [plan, *plan["runners_up"]] if option["time"] < math.inf]
    axes.barh(
        [title(o) for o in shown], [o["time"] for o in shown], color=["#0072B2"] + ["#999999"] * len(shown)
    )
    axes.invert_yaxis()
    axes.set_xlabel(f"{plan['aim']} of a job's time (s)")
