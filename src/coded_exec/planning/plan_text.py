"""A plan in words. Each private function gives one paragraph or table, or "" if it has nothing to show."""

import math
import textwrap
from collections.abc import Sequence

from .candidates import Candidate
from .comparisons import Comparison
from .formatting import seconds, table
from .naming import python, title
from .strategy import ADAPTIVE, MAP
from .summary import Summary

_WIDTH = 100  # characters
_MAX_WORKER_ROWS = 16


def as_text(summary: Summary, interval: tuple[float, float], warnings: Sequence[str], details: bool) -> str:
    parts = [_choice(summary, interval), _measured(summary)]
    if details:
        runners_up = [_row("Runners-up", "", each, summary.main) for each in summary.runners_up]
        parts += [table(runners_up), _scalings(summary), _fits(summary.main), _workers(summary)]
    for heading, lines in (
        ("Warnings", warnings),
        ("Notes", summary.notes if details else summary.assumptions),
    ):
        wrapped = [textwrap.fill(line, _WIDTH, initial_indent="- ", subsequent_indent="  ") for line in lines]
        parts.append("\n".join([f"{heading}:", *wrapped]) if lines else "")
    return "\n\n".join(filter(None, parts))


def _multiple(factor: float) -> str:
    return "infinite" if factor == math.inf else f"{factor:.2f}×" if factor < 10 else f"{factor:.0f}×"


def _choice(summary: Summary, interval: tuple[float, float]) -> str:
    main, n = summary.main, summary.main.goal.workers
    choice, splitting, kind = main.choice, main.splitting, main.choice.strategy.kind
    aim = f"{main.goal.aim}: {seconds(choice.time)}{'' if choice.measured is None else ', as measured'}"
    if choice.splitting:
        verb = {"product": "code", "map": "back up", "sum": "copy the parts"}[kind]
        head = f"Do not {verb}: {title(choice.setting, n)} is best on {n} workers."
        lines = [aim, "gain: none, since redundancy would cost more than it saves"]
    else:
        low, high = map(_multiple, interval)
        head = f"Use {title(choice.setting, n)}, on {n} workers."
        lines = [
            f"{aim}, against {seconds(splitting.time)} with {splitting.strategy.label(n, n, None)}",
            f"gain: {_multiple(main.gain(choice))} (95% interval {low} to {high})",
        ]
        costs = [f"{_multiple(main.relative_busy(choice))} the busy time"]
        if summary.silent and splitting.time == math.inf:
            lines, costs = [aim, "gain: unknown, since some workers never finished a task"], []
        if choice.strategy is not MAP:
            failures = f"any {choice.survives} of the workers may fail"
            costs.append(f"{_multiple(choice.storage)} the storage; {failures}")
        lines.append(f"cost: {' and '.join(costs)}")
    lines.append({"product": "A = ", "sum": "data = ", "map": ""}[kind] + python(choice.setting, n))
    for other in summary.runners_up:
        if other.strategy is ADAPTIVE and choice.strategy is not ADAPTIVE:
            figures = f"{seconds(other.time)} at {_multiple(other.storage)} the storage"
            lines.append(f"adaptive, if slow workers make steady progress: {figures}")
            lines.append(f"  A = {python(other.setting, n)}")
    return "\n  ".join([head, *lines])


def _measured(summary: Summary) -> str:
    goal = summary.main.goal
    return table(
        {
            "In the log": title(row.setting, row.workers)
            + (f", on {row.workers} workers" if row.workers != goal.workers else ""),
            "jobs": f"{len(row.seconds):,}" + (f" ({row.timeouts:,} timed out)" if row.timeouts else ""),
            f"measured {summary.logged_figure}": seconds(row.figure(goal.quantile)),
            "predicted": "–" if row.predicted_figure is None else seconds(row.predicted_figure),
            "agree": {True: "yes", False: "NO", None: "–"}[row.agrees],
        }
        for row in summary.main.measured
    )


def _workers(summary: Summary) -> str:
    slowest = sorted(summary.worker_factors.items(), key=lambda pair: -pair[1])
    text = table(
        {
            "Worker": repr(name),
            "time over the usual worker's": "never finished" if factor == math.inf else _multiple(factor),
            "law": "its own" if name in summary.with_own_distribution else "the common one",
        }
        for name, factor in slowest[:_MAX_WORKER_ROWS]
    )
    return f"{text}\nThese are the slowest of {len(slowest):,}." if len(slowest) > _MAX_WORKER_ROWS else text


def _row(heading: str, prefix: str, candidate: Candidate, comparison: Comparison) -> dict[str, str]:
    """A candidate's row in a table whose first column has this heading."""
    return {
        heading: prefix + title(candidate.setting, comparison.goal.workers),
        comparison.goal.aim: seconds(candidate.time),
        "gain": _multiple(comparison.gain(candidate)),
        "busy": _multiple(comparison.relative_busy(candidate)),
    } | ({} if candidate.strategy is MAP else {"storage": _multiple(candidate.storage)})


def _scalings(summary: Summary) -> str:
    rows, errors = [], []
    for comparison in summary.main, *summary.other_scalings:
        prefix = f"{comparison.estimate.scaling}:"
        try:
            rows.append(_row("If the scaling is", f"{prefix:10}", comparison.choice, comparison))
        except ValueError as error:  # the caps cannot be met under this scaling
            errors.append(f"{prefix} {error}")
    return "\n".join([table(rows), *errors]) if summary.other_scalings else ""


def _parameters(values: dict[str, float]) -> str:
    shapes = [f"{name} {values[name]:.3g}" for name in ("alpha", "shape", "probability") if name in values]
    scales = [f"{name} {seconds(values[name])}" for name in ("mean", "scale", "slow") if name in values]
    return ", ".join(shapes + scales)


def _fits(main: Comparison) -> str:
    estimate, sizes = main.estimate, len(main.estimate.tables)
    fits = table(
        {
            "Fit": fit.model.family,
            "least time": seconds(fit.model.fixed + fit.model.per_unit),
            "excess": _parameters(fit.model.parameters()),
            "tail error": f"{fit.tail_error:+z.0%}",
            "p-value": f"{fit.p_value:.2f}",
            "verdict": "used" if fit.model.family == estimate.family else "fits" if fit.good else "poor",
        }
        for fit in estimate.fits
    )
    used = f"The plan uses the {estimate.family} fit"
    if not estimate.parametric:
        reason = "The best fit's tail is too heavy" if estimate.light_tail else "No model fits well"
        used = f"{reason}, so the plan uses the measured times themselves"
    text = (
        f"{len(main.timings.seconds):,} tasks of {sizes} size{'s' * (sizes > 1)}, {main.timings.stopped.sum():,} of "
        f"them stopped. {used}, under {estimate.scaling} scaling. Tail error is a fit's error in the mean of the "
        f"slowest of {main.goal.workers} tasks."
    )
    return f"{fits}\n{textwrap.fill(text, _WIDTH)}"
