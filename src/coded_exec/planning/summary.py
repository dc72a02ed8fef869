"""What a plan has to show beside its choice: the runners-up, the fits and the assumptions, and all that as data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..models.distributions import Floats
from .candidates import Candidate
from .comparisons import Comparison
from .formatting import seconds
from .naming import described, python
from .strategy import MAP, MDS, SUM, Strategy


class Summary:
    """The one source of a plan's text, its JSON and its plot."""

    def __init__(self, comparisons: Sequence[Comparison], shown: Sequence[Strategy]) -> None:
        """`comparisons` has one for each scaling that the times leave possible. The plan follows the first."""
        self.main, *self.other_scalings = comparisons
        main, self._shown = self.main, shown
        self.each_k = main.candidates(MDS) if MDS in shown else []
        others = [
            *sorted(self.each_k, key=lambda candidate: candidate.time)[:3],
            *(candidate for strategy in shown for candidate in main.best(strategy)),
            *(candidate for candidate in self.each_k if candidate.k == 1),
            *(main.candidates(SUM) if SUM in shown else []),
            main.splitting,
        ]
        unique = {other.setting: other for other in others if other.setting != main.choice.setting}
        self.runners_up = sorted(unique.values(), key=lambda candidate: candidate.time)
        # In a map the differences are between items, and say nothing of the workers.
        differences = None if main.timings.items else main.estimate.differences
        self.silent = differences.silent if differences else []
        self.worker_factors = differences.by_name if differences else {}
        self.with_own_distribution = differences.own if differences else {}
        self.logged_figure = replace(main.goal, arrival_rate=None).aim  # what `Measured.figure` gives
        self.assumptions = [*main.timings.notes, *self._assumptions()]
        self.notes = [*self.assumptions, *self._remarks()]

    def as_dict(self) -> dict[str, object]:
        """The keys are public, as `coded-exec plan --json` prints them."""
        main, estimate = self.main, self.main.estimate
        size, (times, survival), grid, curves = estimate.tables[0].size, *self.tail()
        return {
            "workers": main.goal.workers,
            "aim": main.goal.aim,
            **_candidate(main.choice, main),
            "splitting": _candidate(main.splitting, main),
            "runners_up": [_candidate(candidate, main) for candidate in self.runners_up],
            "each_k": [{"k": candidate.k, "time": candidate.time} for candidate in self.each_k],
            "tasks": len(main.timings.seconds),
            "stopped": int(main.timings.stopped.sum()),
            "sizes": sorted(table.size for table in estimate.tables),
            "family": estimate.family,
            "scaling": estimate.scaling,
            "fits": [
                {
                    "family": fit.model.family,
                    "good": fit.good,
                    "tail_error": fit.tail_error,
                    "p_value": fit.p_value,
                    "fixed": fit.model.fixed,
                    "per_unit": fit.model.per_unit,
                    "excess": fit.model.parameters(),
                }
                for fit in estimate.fits
            ],
            "tail": {
                "size": size,
                "measured": {"seconds": times.tolist(), "survival": survival.tolist()},
                "fitted": {"seconds": grid.tolist()}
                | {name: curve.tolist() for name, curve in curves.items()},
            },
            "other_scalings": [_other_scaling(comparison) for comparison in self.other_scalings],
            "measured": [
                {
                    **described(row.setting, row.workers),
                    "workers": row.workers,
                    "jobs": len(row.seconds),
                    "timeouts": row.timeouts,
                    "figure": self.logged_figure,
                    "measured": row.figure(main.goal.quantile),
                    "predicted": row.predicted_figure,
                    "agrees": row.agrees,
                }
                for row in main.measured
            ],
            "each_worker": [
                {"worker": name, "factor": factor, "own_law": name in self.with_own_distribution}
                for name, factor in self.worker_factors.items()
            ],
            "silent": self.silent,
            "assumptions": self.assumptions,
            "notes": self.notes,
        }

    def tail(self) -> tuple[tuple[Floats, Floats], Floats, dict[str, Floats]]:
        """The share of tasks still running against time, at the best observed size.

        Returns the measured curve as times and shares, a grid of times, and each fit's curve on that grid.
        """
        table, fits = self.main.estimate.tables[0], self.main.estimate.fits
        last = len(table.times) - 1
        # Of the measured points, 60 are spread evenly and 60 crowd into the tail.
        ranks = np.append(np.linspace(0, last, 60), last + 1 - np.geomspace(1, last + 1, 60))
        kept = np.unique(ranks.round().astype(int).clip(0, last))
        end = float(table.times[-1]) or 1.0
        grid = np.geomspace(max(0.8 * float(table.times[0]), 1e-4 * end), 1.25 * end, 100)
        curves = {fit.model.family: fit.model.sf(grid, table.size) for fit in fits}
        return (table.times[kept], table.survival[kept]), grid, curves

    def _assumptions(self) -> Iterator[str]:
        """The notes without which the plan could be misread. They are always printed."""
        main, estimate = self.main, self.main.estimate
        scaling, size = estimate.scaling, estimate.tables[0].size
        if MAP in main.strategies:
            yield (
                f"The figures are for the last {main.splitting.k} items of a map, which run side by side. Earlier "
                "items add the same time with backups or without."
            )
        elif len(estimate.tables) == 1 and SUM not in main.strategies and scaling != main.timings.scaling:
            fastest = seconds(estimate.times.per_unit * size)
            assumed = {
                "server": "the whole duration grows in proportion to a task's size (delta = 0)",
                "data": f"the fastest possible time, {fastest}, grows with a task's size and the rest does not",
                "additive": "a larger task takes the sum of several durations",
            }[scaling]
            advice = " Give the scaling, or measure at two sizes." if self.other_scalings else ""
            yield f"One task size shows neither the scaling nor delta. Assumed {scaling} scaling: {assumed}.{advice}"
        elif self.other_scalings:
            names = " or ".join(other.estimate.scaling for other in self.other_scalings)
            yield f"These times cannot tell {scaling} scaling from {names}. Assumed {scaling}."
        if not main.timings.records:
            yield "Redundancy cannot help a task that is slow because of its own data: every copy is as slow."

    def _remarks(self) -> Iterator[str]:
        """The notes that are printed only with the details."""
        main, estimate, n = self.main, self.main.estimate, self.main.goal.workers
        if not main.timings.records and MAP not in self._shown and [t.size for t in estimate.tables] == [1]:
            yield f"Each measured task is taken as one worker's share of a job split {n} ways."
        if main.timings.scaling == estimate.scaling:
            how = "were slow throughout" if estimate.scaling == "server" else "lost their time at once"
            yield f"The pieces show that late workers {how}, which is {estimate.scaling} scaling."
        if latency := main.goal.latency:
            yield f"The log's jobs took {seconds(latency)} beyond their tasks, which every prediction includes."
        if not estimate.allows(1.5):  # Any fractional size would do for this test.
            yield f"Additive {estimate.fit.model.family} times need whole task sizes, so k must divide {n}."
        for strategy in self._shown:
            if strategy.needs_progress and strategy not in main.strategies and main.best(strategy):
                yield (
                    f"The strategy {strategy.name!r} is shown but not chosen: it needs slow workers to make steady "
                    "progress, which whole tasks' times cannot show. Add it to the strategies to allow it."
                )
        if main.splitting.time == math.inf and not main.splitting.may_hang:
            yield "Splitting's figure is infinite, since the fitted tail is that heavy or its queue grows for ever."


def _candidate(candidate: Candidate, comparison: Comparison) -> dict[str, object]:
    return described(candidate.setting, comparison.goal.workers) | {
        "time": candidate.time,
        "gain": comparison.gain(candidate),
        "storage": candidate.storage,
        "busy": comparison.relative_busy(candidate),
        "survives": candidate.survives,
        "python": python(candidate.setting, comparison.goal.workers),
        "trusts_log": candidate.measured is not None,
    }


def _other_scaling(comparison: Comparison) -> dict[str, object]:
    try:
        return {"scaling": comparison.estimate.scaling} | _candidate(comparison.choice, comparison)
    except ValueError as error:  # the caps can be met under one scaling and not under another
        return {"scaling": comparison.estimate.scaling, "error": str(error)}
