"""Backup tasks in a queue, against the number of workers: most figures of Hirai and others."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Literal

import msgspec
import numpy as np
from harness.estimates import overhead_claim, sampled_rows
from harness.lab import Lab, Sample
from harness.results import Claim, Panel, Result, Row
from harness.trials import Point

import coded_exec as ce

from .base import Kind

Family = Literal["weibull", "pareto"]
Strategy = Literal["N", "B"] | float  # or the delay ξ of a backup
SHAPES = {"weibull": "α", "pareto": "β"}
METRICS = {
    "T": ("throughput", "maximum throughput T", "jobs/s"),
    "W": ("mean_response", "mean response time W", "s"),
    "P": ("total_processing", "total processing time P", "s"),
}


def with_mean(family: Family, shape: float, mean: float = 1.0) -> ce.Weibull | ce.Pareto:
    if family == "weibull":
        return ce.Weibull(mean / math.gamma(1 + 1 / shape), shape)
    return ce.Pareto(mean * (shape - 1) / shape, shape)


def strategy_name(strategy: Strategy) -> str:
    return f"Model {strategy}" if isinstance(strategy, str) else f"delayed, ξ = {strategy:g}"


class Queue(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """The settings that the paper's figures share. M counts pairs of workers."""

    work: float
    arrival_rate: float
    m: tuple[int, ...]
    simulated_m: tuple[int, ...]
    measured_m: int
    measured_shapes: tuple[tuple[Family, float], ...]

    def point(self, family: Family, shape: float, m: int, strategy: Strategy) -> Point:
        """Its unit of time is one job's work."""
        model, n = ce.ServiceModel(with_mean(family, shape, 1 / (2 * m))), 2 * m
        name = f"queue, {family} {shape:g}, {strategy_name(strategy)}"
        delay = 0.0 if isinstance(strategy, str) else strategy / m
        return Point(
            name, model, n, n if strategy == "N" else m, "repetition", delay, self.arrival_rate * self.work
        )


@cache
def solve(queue: Queue, family: Family, shape: float, m: int, strategy: Strategy):
    after = {"N": None, "B": 0}.get(strategy, strategy)
    return ce.backup_queue(with_mean(family, shape), 2 * m, queue.work, queue.arrival_rate, after)


class Trend(msgspec.Struct, forbid_unknown_fields=True):
    """A claim about the curves of the given shapes, or about all curves."""

    curves_are: Literal["rising", "falling", "flat", "above 1", "below 1"] | None = None
    in_order: Literal["rising", "falling"] | None = None
    lowest: Literal["first"] | None = None
    shapes: list[float] | None = None
    from_m: int = 1


class Backups(Kind):
    queue: Queue
    metric: Literal["T", "W", "P"]
    law: Family
    shapes: list[float]
    strategies: list[Strategy]
    over: Strategy | None = None
    claims: tuple[Trend, ...] = ()

    def points(self, shape: float, m: int, strategy: Strategy) -> list[Point]:
        """The strategy, and the one that it is divided by."""
        return [self.queue.point(self.law, shape, m, s) for s in (strategy, self.over) if s is not None]

    def groups(self) -> list[list[Point]]:
        shapes = [shape for shape in self.shapes if (self.law, shape) in self.queue.measured_shapes]
        return [self.points(shape, self.queue.measured_m, s) for shape in shapes for s in self.strategies]

    def result(self, lab: Lab) -> Result:
        queue, (field, ylabel, unit) = self.queue, METRICS[self.metric]
        sampled, rows, curves = {*queue.simulated_m, queue.measured_m}, [], {}
        for shape in self.shapes:
            for strategy in self.strategies:
                names = [f"{SHAPES[self.law]} = {shape:g}"] * (
                    len(self.shapes) > 1 or len(self.strategies) == 1
                )
                series = ", ".join(names + [strategy_name(strategy)] * (len(self.strategies) > 1))
                curves[shape, series] = curve = {}
                for m in sorted({*queue.m, *sampled}):
                    curve[m] = getattr(solve(queue, self.law, shape, m, strategy), field)
                    if self.over is not None:
                        curve[m] /= getattr(solve(queue, self.law, shape, m, self.over), field)
                    rows.append(theory := Row(series, "theory", 2 * m, curve[m]))
                    if m in sampled:
                        points = self.points(shape, m, strategy)
                        rows += sampled_rows(lab, theory, points, self._ratio, queued=self.metric == "W")
        claims = [claim for trend in self.claims for claim in _judge(trend, curves)]
        if measured := [point for group in self.groups() for point in group]:
            claims.append(overhead_claim(lab, measured))
        ylabel += f", {unit}" if self.over is None else f", as a ratio to {strategy_name(self.over)}"
        shape = f", {SHAPES[self.law]} = {self.shapes[0]:g}" * (len(self.shapes) == 1)
        title = f"{self.law}{shape}, b = {queue.work:g} s, λ = {queue.arrival_rate:g}/s"
        return Result([Panel(title, "workers, 2M", ylabel, rows)], claims)

    def _ratio(self, *samples: Sample) -> tuple:
        field = {"T": "elapsed", "W": "response", "P": "busy"}[self.metric]
        top, bottom, *_ = *(getattr(sample, field) * self.queue.work for sample in samples), 1.0
        return (bottom, top) if self.metric == "T" else (top, bottom)


def _judge(trend: Trend, curves: dict[tuple[float, str], dict[int, float]]) -> Iterator[Claim]:
    chosen = {
        series: np.array([y for m, y in curve.items() if m >= trend.from_m])
        for (shape, series), curve in curves.items()
        if trend.shapes is None or shape in trend.shapes
    }
    if not chosen or not all(map(len, chosen.values())):
        yield Claim("a claim about curves that are not in this figure", None, "change or remove it")
        return
    where = f" from M = {trend.from_m}" * (trend.from_m > 1)
    if trend.curves_are:
        for series, y in chosen.items():
            evidence = f"it runs from {y[0]:.4g} to {y[-1]:.4g}"
            yield Claim(
                f"{series}: the curve is {trend.curves_are}{where}", _is(trend.curves_are, y), evidence
            )
    if trend.in_order:
        last = np.array([y[-1] for y in chosen.values()])
        text = f"at the largest M, the values are {trend.in_order} from the first curve to the last"
        yield Claim(text, _is(trend.in_order, last), ", ".join(f"{y:.4g}" for y in last))
    if trend.lowest:
        (series, first), *others = chosen.items()
        ratios = np.array([y / first for _, y in others] or [[1.0]])
        evidence = f"the others are {ratios.min():.3g} to {ratios.max():.3g} times as high"
        yield Claim(f"{series} is the lowest at every M{where}", bool(ratios.min() >= 1), evidence)


def _is(kind: str, y: np.ndarray) -> bool:
    tests = {
        "rising": y[1:] > y[:-1],
        "falling": y[1:] < y[:-1],
        "flat": np.isclose(y, y[0], rtol=1e-6, atol=0),
        "above 1": y > 1,
        "below 1": y < 1,
    }
    return bool(tests[kind].all())
