"""The mean job time against k: most figures of Peng, Soljanin and Whiting."""

import math
from collections.abc import Iterator

import numpy as np
from harness.estimates import overhead_claim, sampled_rows
from harness.lab import Lab
from harness.results import Claim, Panel, Result, Row
from harness.trials import Point

import coded_exec as ce

from .base import Kind, Parameters, describe, divisors, label, model_of

CLEAR_LEAD = 0.05


class Tradeoff(Kind):
    fixed: Parameters
    curves: list[Parameters]
    n: int = 12
    ks: tuple[int, ...] = ()
    codes: tuple[str, ...] = ("gaussian",)
    best: tuple[int | str, ...] = ()
    best_in_limit: tuple[int, ...] = ()
    closed_form: str = ""
    simulated_jobs: int | None = None

    def __post_init__(self) -> None:
        if any(claimed and len(claimed) != len(self.curves) for claimed in (self.best, self.best_in_limit)):
            raise ValueError(f"{self.name}: give one best k for each curve, or leave the list out")

    def points(self, curve: Parameters, code: str) -> list[Point]:
        model = model_of(self.fixed | curve)
        return [Point(self.name, model, self.n, k, code) for k in self.ks or divisors(self.n)]

    def groups(self) -> list[list[Point]]:
        return [self.points(curve, code) for code in self.codes for curve in self.curves]

    def result(self, lab: Lab) -> Result:
        panels, claims = [], list(self._theory_claims())
        for code in self.codes:
            where, rows, everything = f"{code}: " * (len(self.codes) > 1), [], []
            for curve in self.curves:
                points = self.points(curve, code)
                rows += self._rows(lab, label(curve), points)
                claims.append(best_k_claim(lab, points, f"{where}{label(curve)}: "))
                everything += points
            claims.append(overhead_claim(lab, everything, where))
            title = f"{where}n = {self.n}, {describe(self.fixed)}"
            xlabel, ticks = "k (1 is replication, n is splitting)", [point.k for point in points]
            panels.append(Panel(title, xlabel, "mean job time, in the model's unit", rows, xticks=ticks))
        return Result(panels, claims)

    def _rows(self, lab: Lab, series: str, points: list[Point]) -> Iterator[Row]:
        times = {point: point.job_time().mean for point in points}
        for point, time in times.items():
            best = len(self.curves) <= 3 and time == min(times.values())  # more labels would overlap
            yield (theory := Row(series, "theory", point.k, time, setting="best" * best))
            yield from sampled_rows(lab, theory, [point], simulated_jobs=self.simulated_jobs)
        if self.best_in_limit:
            for k in np.geomspace(points[0].k, self.n, 150):
                yield Row(series, "asymptote", k, ce.large_n_time(points[0].model, min(1, k / self.n)))

    def _theory_claims(self) -> Iterator[Claim]:
        for index, curve in enumerate(self.curves):
            name, model = label(curve), model_of(self.fixed | curve)
            times = {point.k: point.job_time().mean for point in self.points(curve, "gaussian")}
            if self.best:
                yield _least(f"{name}: in theory", self.best[index], times)
            if self.best_in_limit:
                limits = {k: ce.large_n_time(model, k / self.n) for k in times}
                yield _least(f"{name}: in the limit of large n", self.best_in_limit[index], limits)
            if self.closed_form:
                real, best = ce.closed_form_k(model, self.n), ce.best_k(model, self.n)
                text = f"{name}: the best k of 1..n is next to the {real:.3g} of {self.closed_form}"
                yield Claim(text, math.floor(real) <= best <= math.ceil(real), f"it is {best}")


def _least(where: str, claimed: int | str, times: dict[int, float]) -> Claim:
    best, worst = min(times, key=times.get), max(times.values())
    if claimed == "any":
        flat = math.isclose(times[best], worst)
        return Claim(f"{where} every k is as good", flat, f"times run from {times[best]:.4g} to {worst:.4g}")
    holds = math.isclose(times.get(claimed, math.inf), times[best])
    return Claim(f"{where} the best k is {claimed}", holds, f"k = {best} takes {times[best]:.4g}")


def best_k_claim(lab: Lab, points: list[Point], where: str) -> Claim:
    """Compares with the jobs' own draws, not with theory, so that luck plays no part."""
    text = f"{where}the measured best k is that of the same jobs' drawn limits"
    samples = {point.k: lab.measured(point) for point in points}
    if not all(samples.values()) or len(samples) < 2:
        return Claim(text, None, "not measured at two or more k")
    limits = {k: sample.ideal.elapsed.mean() for k, sample in samples.items()}
    first, second = sorted(limits, key=limits.get)[:2]
    lead, measured = limits[second] / limits[first] - 1, min(samples, key=lambda k: samples[k].elapsed.mean())
    evidence = f"measured {measured}, limits {first}, which leads {second} by {lead:.1%}"
    if lead < CLEAR_LEAD:
        return Claim(text, None, f"{evidence}, less than {CLEAR_LEAD:.0%}")
    return Claim(text, measured == first, evidence, sampled=True)
