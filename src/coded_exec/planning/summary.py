"""A plan as plain data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .candidates import Option
from .comparisons import Comparison, gain, ratio
from .differences import Differences
from .estimates import Estimate
from .families import Parametric
from .formatting import seconds
from .lifetables import LifeTable
from .measured import Measured
from .naming import described, python


def summary(comparisons: Sequence[Comparison], shown: Sequence[str]) -> dict[str, Any]:
    main, *rivals = comparisons
    estimate, choice, found = main.estimate, main.choice, main.timings
    each_k = main.candidates("mds") if "mds" in shown else []
    others = [
        *sorted(each_k, key=lambda option: option.time)[:3],
        *(option for family in shown for option in main.best(family)),
        *(option for option in each_k if option.k == 1),
        *(main.candidates("sum") if "sum" in shown else []),
        main.splitting,
    ]
    unique = {option.setting: option for option in others if option.setting != choice.setting}
    assumptions = [*found.notes, *_assumptions(main, rivals)]
    differences = None if found.items else estimate.differences
    return {
        "workers": main.goal.workers,
        "aim": main.goal.aim,
        **_option(choice, main),
        "splitting": _option(main.splitting, main),
        "runners_up": [_option(option, main) for option in sorted(unique.values(), key=lambda o: o.time)],
        "each_k": [{"k": option.k, "time": option.time} for option in each_k],
        "tasks": len(found.seconds),
        "stopped": int(found.stopped.sum()),
        "sizes": sorted(table.size for table in estimate.tables),
        "family": estimate.family,
        "scaling": estimate.scaling,
        "fits": [
            {
                "family": fit.model.family,
                "good": fit.good,
                "tail_error": fit.tail_error,
                "p_value": fit.p_value,
            }
            | _parameters(fit.model)
            for fit in estimate.fits
        ],
        "tail": _tail(estimate),
        "other_scalings": [_rival(rival) for rival in rivals],
        "measured": [_measured(row, main) for row in main.measured],
        "each_worker": _each_worker(differences) if differences else [],
        "silent": differences.silent if differences else [],
        "assumptions": assumptions,
        "notes": [*assumptions, *_notes(main, shown)],
    }


def _option(option: Option, comparison: Comparison) -> dict[str, Any]:
    return described(option.setting, option.goal.workers) | {
        "time": option.time,
        "gain": gain(comparison.splitting, option),
        "storage": option.storage,
        "busy": ratio(option.busy, comparison.splitting.busy),
        "survives": option.survives,
        "python": python(option),
        "trusts_log": option.measured is not None,
    }


def _measured(row: Measured, main: Comparison) -> dict[str, Any]:
    """A log shows the time in service. Its waits in the queue are those of another arrival rate."""
    p, option = main.goal.quantile, row.predicted
    return described(row.setting, row.workers) | {
        "workers": row.workers,
        "jobs": len(row.seconds),
        "timeouts": row.timeouts,
        "figure": replace(main.goal, arrival_rate=None).aim,
        "measured": float(
            row.seconds.mean() if p is None else np.quantile(row.seconds, p, method="inverted_cdf")
        ),
        "predicted": option and (option.mean if p is None else option.quantile(p)),
        "agrees": row.agrees,
    }


def _each_worker(found: Differences) -> list[dict[str, Any]]:
    factors = dict(zip(found.names, found.factors.tolist(), strict=True))
    return [
        {"worker": name, "factor": factor, "own_law": name in found.own} for name, factor in factors.items()
    ]


def _rival(comparison: Comparison) -> dict[str, Any]:
    try:
        return {"scaling": comparison.estimate.scaling} | _option(comparison.choice, comparison)
    except ValueError as error:  # the caps can be met under one scaling and not under another
        return {"scaling": comparison.estimate.scaling, "error": str(error)}


def _parameters(model: Parametric) -> dict[str, Any]:
    return {"fixed": model.fixed, "per_unit": model.per_unit, "excess": model.parameters()}


def _tail(estimate: Estimate) -> dict[str, Any]:
    """The share of tasks still running against time, as measured and under each fit, at the best observed size."""
    table: LifeTable = estimate.tables[0]
    last = len(table.times) - 1
    ranks = np.append(np.linspace(0, last, 60), last + 1 - np.geomspace(1, last + 1, 60))
    kept = np.unique(ranks.round().astype(int).clip(0, last))
    end = float(table.times[-1]) or 1.0
    grid = np.geomspace(max(0.8 * float(table.times[0]), 1e-4 * end), 1.25 * end, 100)
    return {
        "size": table.size,
        "measured": {"seconds": table.times[kept].tolist(), "survival": table.survival[kept].tolist()},
        "fitted": {"seconds": grid.tolist()}
        | {fit.model.family: fit.model.sf(grid, table.size).tolist() for fit in estimate.fits},
    }


def _assumptions(main: Comparison, rivals: Sequence[Comparison]) -> Iterator[str]:
    """The notes without which the plan could be misread."""
    estimate = main.estimate
    scaling, size = estimate.scaling, estimate.tables[0].size
    if "map" in main.families:
        yield (
            f"The figures are for the last {main.splitting.k} items of a map, which run side by side. Earlier "
            "items add the same time with backups or without."
        )
    elif len(estimate.tables) == 1 and "sum" not in main.families and scaling != main.timings.scaling:
        fastest = seconds(estimate.times.per_unit * size)
        assumed = {
            "server": "the whole duration grows in proportion to a task's size (delta = 0)",
            "data": f"the fastest possible time, {fastest}, grows with a task's size and the rest does not",
            "additive": "a larger task takes the sum of several durations",
        }[scaling]
        yield (
            f"One task size shows neither the scaling nor delta. Assumed {scaling} scaling: {assumed}."
            + " Give the scaling, or measure at two sizes." * bool(rivals)
        )
    elif rivals:
        names = " or ".join(rival.estimate.scaling for rival in rivals)
        yield f"These times cannot tell {scaling} scaling from {names}. Assumed {scaling}."
    if not main.timings.records:
        yield "Redundancy cannot help a task that is slow because of its own data: every copy is as slow."


def _notes(main: Comparison, shown: Sequence[str]) -> Iterator[str]:
    estimate, n = main.estimate, main.goal.workers
    if not main.timings.records and "map" not in shown and [table.size for table in estimate.tables] == [1]:
        yield f"Each measured task is taken as one worker's share of a job split {n} ways."
    if main.timings.scaling == estimate.scaling:
        how = "were slow throughout" if estimate.scaling == "server" else "lost their time at once"
        yield f"The pieces show that late workers {how}, which is {estimate.scaling} scaling."
    if main.goal.latency:
        yield f"The log's jobs took {seconds(main.goal.latency)} beyond their tasks, which every prediction includes."
    if not estimate.allows(1.5):
        yield f"Additive {estimate.fit.model.family} times need whole task sizes, so k must divide {n}."
    for family in "chunks", "adaptive":
        if family in shown and family not in main.families and main.best(family):
            yield (
                f"The strategy {family!r} is shown but not chosen: it needs slow workers to make steady progress, "
                "which whole tasks' times cannot show. Add it to the strategies to allow it."
            )
    if main.splitting.time == math.inf and not main.splitting.silent:
        yield "Splitting's figure is infinite, since the fitted tail is that heavy or its queue grows for ever."
