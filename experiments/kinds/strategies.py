"""Backups, coding, hedged coding and no k on equal workers and equal luck: response time against cost."""

from dataclasses import replace

import msgspec
import numpy as np
from harness.estimates import overhead_claim, ratio_of_means, sampled_rows
from harness.lab import Lab
from harness.results import Claim, Panel, Result, Row
from harness.trials import Point

from .base import Kind, Parameters, describe, model_of

SPLIT, MODEL_B, DELAYED, MDS, HEDGED = (
    "splitting",
    "Model B",
    "delayed backups",
    "MDS coding",
    "hedged coding",
)
ADAPTIVE = "no k"


class Setting(msgspec.Struct, forbid_unknown_fields=True):
    model: Parameters
    arrival_rate: float
    delays: list[float]


class Strategies(Kind):
    n: int
    ks: list[int]
    settings: list[Setting]

    def points(self, setting: Setting) -> dict[tuple[str, str], Point]:
        """By series and label. Backups and hedging have n/2 original tasks."""
        half = self.n // 2
        split = Point(self.name, model_of(setting.model), self.n, self.n, arrival_rate=setting.arrival_rate)
        coded, copied = replace(split, k=half), replace(split, k=half, code="repetition")
        return {
            (SPLIT, ""): split,
            (MODEL_B, ""): copied,
            **{(DELAYED, f"τ = {delay:g}"): replace(copied, delay=delay) for delay in setting.delays},
            **{(MDS, f"k = {k}"): replace(split, k=k) for k in sorted({half, *self.ks})},
            **{(HEDGED, f"τ = {delay:g}"): replace(coded, delay=delay) for delay in setting.delays},
            **{
                (ADAPTIVE, f"tolerate = {self.n - k}"): replace(split, k=k, adaptive=True)
                for k in sorted({half, *self.ks} - {self.n})
            },
        }

    def groups(self) -> list[list[Point]]:
        return [list(self.points(setting).values()) for setting in self.settings]

    def result(self, lab: Lab) -> Result:
        panels, claims = [], []
        for setting in self.settings:
            points, rows, name = self.points(setting), [], describe(setting.model)
            for (series, text), point in points.items():
                if point.adaptive:
                    rows += _adaptive_rows(lab, point, text)
                    continue
                queue = point.job_time().queue(setting.arrival_rate)
                rows.append(
                    theory := Row(series, "theory", queue.total_processing, queue.mean_response, setting=text)
                )
                for row in sampled_rows(
                    lab, theory, [point], lambda sample: (sample.response, 1.0), queued=True
                ):
                    sample = lab.measured(point) if row.source == "measured" else lab.simulated(point)
                    rows.append(replace(row, x=sample.busy.mean()))
            claims += [
                *self._claims(setting, rows, name),
                overhead_claim(lab, list(points.values()), f"{name}: "),
            ]
            title = f"{name}, {setting.arrival_rate:g} jobs a unit"
            panels.append(
                Panel(title, "cost: the workers' busy time per job", "mean response time", rows, False)
            )
        return Result(panels, claims)

    def _claims(self, setting: Setting, rows: list[Row], name: str) -> list[Claim]:
        claims, coded = [], (MDS, f"k = {self.n // 2}")
        pairs = [("response time", coded, (MODEL_B, ""))]
        for text in (f"τ = {delay:g}" for delay in setting.delays):
            pairs += [("response time", (HEDGED, text), (DELAYED, text)), ("cost", (HEDGED, text), coded)]
        for k in sorted({self.n // 2, *self.ks} - {self.n}):
            pairs += [
                (what, (ADAPTIVE, f"tolerate = {self.n - k}"), (MDS, f"k = {k}"))
                for what in ("response time", "cost")
            ]
        for source in "theory", "measured":
            found = {(row.series, row.setting): row for row in rows if row.source == source}
            for what, *pair in pairs:
                first, second = (" at ".join(filter(None, key)) for key in pair)
                text = f"{name}, {source}: {first} has a lower {what} than {second}"
                if all(key in found for key in pair):
                    a, b = (found[key].x if what == "cost" else found[key].y for key in pair)
                    claims.append(Claim(text, bool(a < b), f"{a:.4g} against {b:.4g}", source == "measured"))
        return claims


def _adaptive_rows(lab: Lab, point: Point, text: str) -> list[Row]:
    rows = []
    for source, sample in ("simulated", lab.simulated(point)), ("measured", lab.measured(point)):
        if sample:
            figures = sample.busy.mean(), *ratio_of_means(sample.response, correlated=True)
            overhead = np.median(sample.overhead) if sample.ideal else None
            more = {"jobs": len(sample.busy), "unit_seconds": sample.unit, "median_overhead": overhead}
            rows.append(Row(ADAPTIVE, source, *figures, setting=text, **more))
    return rows
