"""A plan in words."""

import math
import textwrap
from typing import Any

from .formatting import seconds, table
from .naming import title

_WIDTH = 100
_MAX_WORKERS = 16


def as_text(plan: dict[str, Any], details: bool = False) -> str:
    parts = [_choice(plan), _measured(plan)]
    if details:
        parts += [_rivals(plan), _scalings(plan), _fits(plan), _workers(plan)]
    notes = [note for note in plan["notes"] if details or note in plan["assumptions"]]
    for heading, lines in ("Warnings", plan["warnings"]), ("Notes", notes):
        wrapped = [textwrap.fill(line, _WIDTH, initial_indent="- ", subsequent_indent="  ") for line in lines]
        parts.append("\n".join([f"{heading}:", *wrapped]) if lines else "")
    return "\n\n".join(filter(None, parts))


def _times(factor: float) -> str:
    return "infinite" if factor == math.inf else f"{factor:.2f}×" if factor < 10 else f"{factor:.0f}×"


def _choice(plan: dict[str, Any]) -> str:
    plain, kind = plan["splitting"], plan["kind"]
    aim = f"{plan['aim']}: {seconds(plan['time'])}" + ", as measured" * plan["trusts_log"]
    if plan["python"] == plain["python"]:
        verb = {"product": "code", "map": "back up", "sum": "copy the parts"}[kind]
        head = f"Do not {verb}: {title(plan)} is best on {plan['workers']} workers."
        lines = [aim, "gain: none, since redundancy would cost more than it saves"]
    else:
        low, high = map(_times, plan["interval"])
        head = f"Use {title(plan)}, on {plan['workers']} workers."
        lines = [
            f"{aim}, against {seconds(plain['time'])} with {plain['strategy']}",
            f"gain: {_times(plan['gain'])} (95% interval {low} to {high})",
        ]
        costs = [f"{_times(plan['busy'])} the busy time"]
        if plan["silent"] and plain["time"] == math.inf:
            lines, costs = [aim, "gain: unknown, since some workers never finished a task"], []
        if kind != "map":
            costs.append(
                f"{_times(plan['storage'])} the storage; any {plan['survives']} of the workers may fail"
            )
        lines.append(f"cost: {' and '.join(costs)}")
    lines.append({"product": "A = ", "sum": "data = ", "map": ""}[kind] + plan["python"])
    for other in plan["runners_up"]:
        if other["strategy"] == "adaptive" != plan["strategy"]:
            figures = f"{seconds(other['time'])} at {_times(other['storage'])} the storage"
            lines.append(f"adaptive, if slow workers make steady progress: {figures}")
            lines.append(f"  A = {other['python']}")
    return "\n  ".join([head, *lines])


def _measured(plan: dict[str, Any]) -> str:
    rows = [
        {
            "In the log": title(row) + f", on {row['workers']} workers" * (row["workers"] != plan["workers"]),
            "jobs": f"{row['jobs']:,}" + f" ({row['timeouts']:,} timed out)" * bool(row["timeouts"]),
            f"measured {row['figure']}": seconds(row["measured"]),
            "predicted": "–" if row["predicted"] is None else seconds(row["predicted"]),
            "agree": {True: "yes", False: "NO", None: "–"}[row["agrees"]],
        }
        for row in plan["measured"]
    ]
    return table(rows) if rows else ""


def _workers(plan: dict[str, Any]) -> str:
    slowest = sorted(plan["each_worker"], key=lambda row: -row["factor"])
    rows = [
        {
            "Worker": repr(row["worker"]),
            "time over the usual worker's": "never finished"
            if row["factor"] == math.inf
            else _times(row["factor"]),
            "law": "its own" if row["own_law"] else "the common one",
        }
        for row in slowest[:_MAX_WORKERS]
    ]
    more = f"\nThese are the slowest of {len(slowest):,}." * (len(slowest) > len(rows))
    return table(rows) + more if rows else ""


def _row(first: dict[str, str], option: dict[str, Any], aim: str) -> dict[str, Any]:
    figures = {name: _times(option[name]) for name in ("gain", "busy", "storage")}
    if option["kind"] == "map":
        del figures["storage"]
    return first | {aim: seconds(option["time"])} | figures


def _rivals(plan: dict[str, Any]) -> str:
    rows = [_row({"Runners-up": title(option)}, option, plan["aim"]) for option in plan["runners_up"]]
    return table(rows) if rows else ""


def _scalings(plan: dict[str, Any]) -> str:
    if not plan["other_scalings"]:
        return ""
    every = [plan, *plan["other_scalings"]]
    rows = [
        _row({"If the scaling is": f"{option['scaling'] + ':':9} {title(option)}"}, option, plan["aim"])
        for option in every
        if "error" not in option
    ]
    return "\n".join([table(rows), *(f"{o['scaling']}: {o['error']}" for o in every if "error" in o)])


def _fits(plan: dict[str, Any]) -> str:
    def parameters(fit: dict[str, Any]) -> str:
        excess = fit["excess"]
        shapes = [
            f"{name} {excess[name]:.3g}" for name in ("alpha", "shape", "probability") if name in excess
        ]
        scales = [f"{name} {seconds(excess[name])}" for name in ("mean", "scale", "slow") if name in excess]
        return ", ".join(shapes + scales)

    rows = [
        {
            "Fit": fit["family"],
            "least time": seconds(fit["fixed"] + fit["per_unit"]),
            "excess": parameters(fit),
            "tail error": f"{fit['tail_error']:+z.0%}",
            "p-value": f"{fit['p_value']:.2f}",
            "verdict": "used" if fit["family"] == plan["family"] else "fits" if fit["good"] else "poor",
        }
        for fit in plan["fits"]
    ]
    sizes = len(plan["sizes"])
    law = (
        "No model fits well, so the plan uses the measured times themselves"
        if plan["family"] == "empirical"
        else f"The plan uses the {plan['family']} fit"
    )
    text = (
        f"{plan['tasks']:,} tasks of {sizes} size{'s' * (sizes > 1)}, {plan['stopped']:,} of them stopped. {law}, "
        f"under {plan['scaling']} scaling. Tail error is a fit's error in the mean of the slowest of "
        f"{plan['workers']} tasks."
    )
    return f"{table(rows)}\n{textwrap.fill(text, _WIDTH)}"
