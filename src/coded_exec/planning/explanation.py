"""A plan in words."""

import math
import textwrap
from typing import Any

from .text import seconds, table

_WIDTH = 100


def as_text(plan: dict[str, Any]) -> str:
    parts = [_choice(plan), _rivals(plan), _scalings(plan), _fits(plan)]
    for title, lines in ("Warnings", plan["warnings"]), ("Notes", plan["notes"]):
        wrapped = [textwrap.fill(line, _WIDTH, initial_indent="- ", subsequent_indent="  ") for line in lines]
        parts.append("\n".join([f"{title}:", *wrapped]) if lines else "")
    return "\n\n".join(filter(None, parts))


def title(option: dict[str, Any]) -> str:
    """Such as "hedged coding, k = 9, after 2.5 s"."""
    words = [option["strategy"]]
    if option["kind"] == "product":
        words.append(f"k = {option['k']}")
    if option["chunks"] > 1:
        words.append(f"chunks = {option['chunks']}")
    if delay := (option["backup"] or {}).get("seconds"):
        words.append(f"after {seconds(delay)}")
    return ", ".join(words)


def _times(factor: float) -> str:
    return "infinite" if factor == math.inf else f"{factor:.2f}×" if factor < 10 else f"{factor:.0f}×"


def _choice(plan: dict[str, Any]) -> str:
    plain, coded = plan["splitting"], plan["kind"] == "product"
    aim = f"{plan['aim']}: {seconds(plan['time'])}"
    if plan["python"] == plain["python"]:
        head = f"{'Do not code' if coded else 'Do not back up'}: {title(plan)} is best on {plan['workers']} workers."
        lines = [aim, "gain: none, since redundancy would cost more than it saves"]
    else:
        low, high = map(_times, plan["interval"])
        head = f"Use {title(plan)}, on {plan['workers']} workers."
        cost = f"cost: {_times(plan['busy'])} the busy time"
        if coded:
            cost += (
                f" and {_times(plan['storage'])} the storage; any {plan['survives']} of the workers may fail"
            )
        lines = [
            f"{aim}, against {seconds(plain['time'])} with {plain['strategy']}",
            f"gain: {_times(plan['gain'])} (95% interval {low} to {high})",
            cost,
        ]
    return "\n  ".join([head, *lines, "A = " * coded + plan["python"]])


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
