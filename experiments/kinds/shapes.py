"""Weibull and Pareto distributions of equal variation: Table 1 and Figure 4 of Hirai and others."""

import math

import numpy as np
from harness.estimates import overhead_claim
from harness.lab import Lab
from harness.results import Claim, Panel, Result, Row
from harness.trials import Point
from scipy.stats import binomtest

import coded_exec as ce

from .base import Kind
from .queues import SHAPES, Family, Queue, with_mean


def variation(family: Family, shape: float) -> float:
    """The standard deviation over the mean."""
    return math.sqrt(ce.job_time(ce.ServiceModel(with_mean(family, shape)), 1, 1).second_moment - 1)


class Variation(Kind):
    cv: list[float]
    weibull: list[float]
    pareto: list[float]

    def result(self, lab: Lab) -> Result:
        rows, claims = [], []
        for printed, alpha, beta in zip(self.cv, self.weibull, self.pareto, strict=True):
            cv = variation("weibull", alpha)
            exact = 1 + math.sqrt(1 + cv**-2)  # solves CV² = 1 / (β(β − 2))
            rows.append(Row("weibull", "theory", cv, alpha, setting=f"α = {alpha:g}"))
            rows.append(
                Row("pareto", "theory", variation("pareto", exact), exact, setting=f"β = {exact:.4g}")
            )
            holds = f"{cv:.4g} {exact:.4g}" == f"{printed:.4g} {beta:.4g}"
            text = f"α = {alpha:g} and β = {beta:g} both have CV {printed:g}, to the digits printed"
            claims.append(Claim(text, holds, f"CV = {cv:.6g}, at β = {exact:.6f}"))
        ticks = [float(f"{cv:.2g}") for cv in self.cv]
        return Result([Panel("", "coefficient of variation", "shape", rows, xticks=ticks)], claims)


class Tails(Kind):
    queue: Queue
    weibull: list[float]
    pareto: list[float]

    def point(self, family: Family, shape: float) -> Point:
        """In Model N no task is stopped, so every worker's time is seen in full."""
        return self.queue.point(family, shape, self.queue.measured_m, "N")

    def groups(self) -> list[list[Point]]:
        measured = self.queue.measured_shapes
        return [[self.point(family, shape)] for family, shape in measured if shape in getattr(self, family)]

    def result(self, lab: Lab) -> Result:
        panels, claims = [], []
        for family in "weibull", "pareto":
            rows = [row for shape in getattr(self, family) for row in self._rows(lab, family, shape)]
            panels.append(Panel(family, "t, in a worker's mean times", "P(a worker's time > t)", rows))
        far = np.geomspace(1, 1e12, 1201)
        for alpha, beta in zip(self.weibull, self.pareto, strict=True):
            heavier = with_mean("pareto", beta).sf(far) > with_mean("weibull", alpha).sf(far)
            text = f"the tail of β = {beta:g} is in the end heavier than that of α = {alpha:g}"
            evidence = f"from t = {far[~heavier].max(initial=1):.3g} means on"
            claims.append(Claim(text, bool(heavier[-1]), evidence))
        if measured := [point for (point,) in self.groups()]:
            claims.append(overhead_claim(lab, measured))
        return Result(panels, claims)

    def _rows(self, lab: Lab, family: Family, shape: float) -> list[Row]:
        series, sf, point = (
            f"{SHAPES[family]} = {shape:g}",
            with_mean(family, shape).sf,
            self.point(family, shape),
        )
        rows = [Row(series, "theory", t, float(sf(t))) for t in np.geomspace(0.3, 100, 200) if sf(t) > 1e-5]
        sources = {"simulated": (point.simulate(lab.effort.simulated_jobs, lab.seed), 1.0)}
        if lab.measured(point):
            sources["measured"] = lab.records(trial := lab.trials[point]), trial.unit
        for source, (records, unit) in sources.items():
            times = np.array([[a.end - a.start for a in r.attempts] for r in records]) * point.n / unit
            drawn = np.array([record.drawn for record in records]) * point.n / unit
            for t in 0.4, 1, 2, 4, 8, 16, 32:
                if count := int((times > t).sum()):
                    share, limit, theory = count / times.size, float((drawn > t).mean()), float(sf(t))
                    low, high = binomtest(count, times.size).proportion_ci()
                    margin = max(share - low, high - share)
                    more = {"limit": limit}
                    if abs(share - theory) > margin:
                        more["misses_theory_through"] = (
                            "draws" if abs(limit - theory) > margin else "overhead"
                        )
                        more["note"] = f"with no overhead, the same draws give {limit:.4g}"
                    rows.append(Row(series, source, t, share, margin, True, len(records), theory, **more))
        return rows
