"""A plan as plain data."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .comparison import Comparison, gain, ratio
from .estimates import Estimate
from .families import Parametric
from .lifetables import LifeTable
from .strategies import Option
from .text import seconds
from .timings import Timings


def summary(found: Timings, comparisons: Sequence[Comparison], shown: Sequence[str]) -> dict[str, Any]:
    main, *rivals = comparisons
    estimate, choice = main.estimate, main.choice
    each_k = main.candidates("mds") if "mds" in shown else []
    others = [
        *sorted(each_k, key=lambda option: option.time)[:3],
        *(option for family in shown for option in main.best(family)),
        *(option for option in each_k if option.k == 1),
        main.splitting,
    ]
    unique = {_python(option): option for option in others if _python(option) != _python(choice)}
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
        "notes": [*found.notes, *_notes(main, rivals, shown)],
    }


def _option(option: Option, comparison: Comparison) -> dict[str, Any]:
    return {
        "kind": "map" if option.family == "map" else "product",
        "strategy": _strategy(option),
        "k": option.k,
        "code": "repetition" if option.family == "backups" else None,
        "backup": option.backup and option.backup.describe(),
        "chunks": option.chunks,
        "time": option.time,
        "gain": gain(comparison.splitting, option),
        "storage": option.storage,
        "busy": ratio(option.busy, comparison.splitting.busy),
        "survives": option.survives,
        "python": _python(option),
    }


def _rival(comparison: Comparison) -> dict[str, Any]:
    try:
        return {"scaling": comparison.estimate.scaling} | _option(comparison.choice, comparison)
    except ValueError as error:  # the caps can be met under one scaling and not under another
        return {"scaling": comparison.estimate.scaling, "error": str(error)}


def _strategy(option: Option) -> str:
    if option.family == "map":
        return "no backups" if option.splitting else "delayed backups" if option.delay else "backups"
    if option.family == "mds":
        return "splitting" if option.splitting else "replication" if option.k == 1 else "coding"
    names = {"hedged": "hedged coding", "chunks": "coding in chunks"}
    return names.get(option.family, "delayed backups" if option.delay else "backups")


def _python(option: Option) -> str:
    after = f"backup=ce.After({option.delay:g})"
    if option.family == "map":
        backup = "backup=None" if option.splitting else after if option.delay else "backup=ce.Immediately()"
        return f"cluster.map(function, items, {backup})"
    extras = ['code="repetition"'] * (option.family == "backups") + [after] * bool(option.delay)
    extras += [f"chunks={option.chunks}"] * (option.chunks > 1)
    return f"cluster.encode({', '.join(['matrix', f'k={option.k}', *extras])})"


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


def _notes(main: Comparison, rivals: Sequence[Comparison], shown: Sequence[str]) -> Iterator[str]:
    estimate, n = main.estimate, main.goal.workers
    scaling, size = estimate.scaling, estimate.tables[0].size
    if "map" in shown:
        yield (
            f"The figures are for the last {main.splitting.k} items of a map, which run side by side. Earlier "
            "items add the same time with backups or without."
        )
    elif len(estimate.tables) == 1:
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
        if size == 1:
            yield f"Each measured task is taken as one worker's share of a job split {n} ways."
    elif rivals:
        names = " or ".join(rival.estimate.scaling for rival in rivals)
        yield f"These times cannot tell {scaling} scaling from {names}. Assumed {scaling}."
    if not estimate.allows(1.5):
        yield f"Additive {estimate.fit.model.family} times need whole task sizes, so k must divide {n}."
    if "chunks" in shown and "chunks" not in main.families and main.best("chunks"):
        yield (
            "Chunks are shown but not chosen: they need slow workers to make steady progress, which whole "
            "tasks' times cannot show. Add chunks to the strategies to allow them."
        )
    if main.splitting.time == math.inf:
        yield "Splitting's figure is infinite, since the fitted tail is that heavy or its queue grows for ever."
    yield "Redundancy cannot help a task that is slow because of its own data: every copy is as slow."
