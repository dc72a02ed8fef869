"""Replication and splitting against n, under additive Pareto times, with the bound of Theorem 7."""

from harness.estimates import overhead_claim, sampled_rows
from harness.lab import Lab
from harness.results import Claim, Panel, Result, Row
from harness.trials import Point

import coded_exec as ce

from .base import Kind


def replication_bound(distribution: ce.Pareto, eta: float, n: int) -> float:
    """Theorem 7's lower bound on the mean time of replication."""
    mean, fourth = (distribution.minimum**p * distribution.alpha / (distribution.alpha - p) for p in (1, 4))
    return n * (mean - eta) * (1 - 21 * fourth / (n**2 * eta**4)) ** n


class Growth(Kind):
    minimum: float
    alpha: float
    eta: float
    ns: list[int]
    simulated: list[int]
    measured: list[int]
    bound_wins_from: int

    def __post_init__(self) -> None:
        if self.alpha <= 4:
            raise ValueError(f"{self.name}: the bound needs a fourth moment, so alpha must be above 4")

    def points(self, n: int) -> list[Point]:
        model = ce.ServiceModel(ce.Pareto(self.minimum, self.alpha), "additive")
        return [Point(self.name, model, n, k) for k in (1, n)]

    def groups(self) -> list[list[Point]]:
        return [self.points(n) for n in self.measured]

    def result(self, lab: Lab) -> Result:
        rows, times, distribution = [], {}, ce.Pareto(self.minimum, self.alpha)
        for n in sorted({*self.ns, *self.simulated, *self.measured}):
            for series, point in zip(("replication", "splitting"), self.points(n), strict=True):
                rows.append(theory := Row(series, "theory", n, point.job_time().mean))
                times[series, n] = theory.y
                if n in self.simulated + self.measured:
                    rows += sampled_rows(lab, theory, [point])
        bounds = {n: replication_bound(distribution, self.eta, n) for n in self.ns}
        rows += [Row("replication", "asymptote", n, bound) for n, bound in bounds.items()]
        wins = [n for n in self.ns if bounds[n] > times["splitting", n]]
        slack = min(times["replication", n] / bounds[n] for n in self.ns)
        lead = min(times["replication", n] / times["splitting", n] for n in self.ns)
        claims = [
            Claim("splitting beats replication at every n", lead > 1, f"by {lead:.3g} times or more"),
            Claim("replication lies above its bound", slack > 1, f"by {slack:.3g} times or more"),
            Claim(
                f"the bound lies above splitting from n = {self.bound_wins_from}",
                wins == [n for n in self.ns if n >= self.bound_wins_from],
                f"first at n = {wins[0]}" if wins else "at no n",
            ),
            *(overhead_claim(lab, self.points(n), f"n = {n}: ") for n in self.measured),
        ]
        title = f"pareto, additive scaling, α = {self.alpha:g}, η = {self.eta:g}"
        ticks = sorted({*self.simulated, *self.measured})
        return Result(
            [
                Panel(
                    title,
                    "n",
                    "mean job time, in the model's unit",
                    rows,
                    xticks=ticks,
                    ylim=(min(times.values()) / 10, None),
                )
            ],
            claims,
        )
