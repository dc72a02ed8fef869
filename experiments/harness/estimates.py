"""From samples to points with intervals, with the reason wherever one misses the theory."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import stdtrit

from .lab import Lab, Sample
from .results import Claim, Row
from .trials import Point

MAX_OVERHEAD = 0.10  # the figures claim that the median job is within this share of its drawn limit
BATCHES = 10  # into which correlated jobs are cut, so that the batches' means are nearly independent
SLACK = 0.001  # a gap to theory below this share is no miss, however narrow the interval
# Every figure plots a ratio of two means over jobs: a mean time is its ratio to 1.
Ratio = Callable[..., tuple[np.ndarray | float, np.ndarray | float]]


def ratio_of_means(top, bottom=1.0, correlated: bool = False) -> tuple[float, float]:
    """The estimate and half its 95% interval, by the delta method. Correlated jobs are taken in batches."""
    top, bottom = np.broadcast_arrays(top, bottom)
    ratio = top.mean() / bottom.mean()
    errors = (top - ratio * bottom) / bottom.mean()
    if correlated and len(errors) > BATCHES:
        errors = np.array([batch.mean() for batch in np.array_split(errors, BATCHES)])
    spread = errors.std(ddof=1) / math.sqrt(len(errors))
    return float(ratio), float(stdtrit(len(errors) - 1, 0.975) * spread)


def doubt(point: Point, sample: Sample, queued: bool) -> str:
    """Why an interval from this sample means nothing, if so."""
    job = point.job_time()
    if job.second_moment == math.inf:
        return "the variance is infinite"
    copies = point.n // point.k if point.code == "repetition" else point.n - point.k + 1
    if queued and point.model.distribution.tail_index * copies <= 4:
        return "the variance of the wait is infinite"
    variance, times = job.second_moment - job.mean**2, (sample.ideal or sample).elapsed
    if times.var() < variance / 4 and variance / len(times) > (0.01 * job.mean) ** 2:
        return "most of the variance lies in jobs too rare for this sample"
    return ""


def sampled_rows(
    lab: Lab,
    theory: Row,
    points: Sequence[Point],
    ratio: Ratio = lambda sample: (sample.elapsed, 1.0),
    queued: bool = False,
    simulated_jobs: int | None = None,
) -> list[Row]:
    """The simulated estimate of a theory row, and the measured one if the log has it.

    `ratio` takes a sample of each point. `queued` says that it uses response times.
    """
    sources = {"simulated": [lab.simulated(point, simulated_jobs) for point in points]}
    if all(measured := [lab.measured(point) for point in points]):
        sources["measured"] = measured
    rows = []
    for source, samples in sources.items():
        y, margin = ratio_of_means(*ratio(*samples), queued)
        limit, limit_margin, more = y, margin, {}
        if source == "measured":
            limit, limit_margin = ratio_of_means(*ratio(*(sample.ideal for sample in samples)), queued)
            more = {
                "limit": limit,
                "unit_seconds": samples[0].unit,
                "median_limit_ms": min(1000 * s.unit * np.median(s.ideal.elapsed) for s in samples),
                "median_overhead": np.median(np.hstack([sample.overhead for sample in samples])),
            }
        why = next(filter(None, (doubt(*pair, queued) for pair in zip(points, samples, strict=True))), "")
        notes = [f"the interval means nothing: {why}"] if why else []
        cause = None
        if _outside(theory.y, y, margin):
            cause = "draws" if _outside(theory.y, limit, limit_margin) else "overhead"
            gap = f"{y / theory.y - 1:+.2%} from theory"
            if cause == "overhead":
                notes.append(f"{gap}, through overhead: the same draws without it agree with theory")
            elif source == "measured":
                luck = "the rare jobs" if why else "chance"
                notes.append(
                    f"{gap}: {limit / theory.y - 1:+.2%} is in the draws ({luck}), the rest overhead"
                )
            else:
                notes.append(gap if why else f"{gap}, by chance: at least 1 in 20 such intervals miss")
        rows.append(
            Row(
                *(theory.series, source, theory.x, y, margin),
                interval_trusted=not why,
                jobs=len(samples[0].elapsed),
                theory=theory.y,
                misses_theory_through=cause,
                setting=theory.setting,
                note="; ".join(notes),
                **more,
            )
        )
    return rows


def _outside(value: float, centre: float, margin: float) -> bool:
    return abs(value - centre) > max(margin, SLACK * abs(centre))


def overhead_claim(lab: Lab, points: Sequence[Point], where: str = "") -> Claim:
    text = f"{where}the median overhead above the drawn limit is at most {MAX_OVERHEAD:.0%}"
    samples = [lab.measured(point) for point in points]
    if not all(samples):
        return Claim(text, None, "not measured")
    shares = np.hstack([sample.overhead for sample in samples])
    extra = np.hstack([1000 * s.unit * (s.elapsed - s.ideal.elapsed) for s in samples])
    evidence = f"{np.median(shares):.1%}, or {np.median(extra):.1f} ms, over {len(shares):,} jobs"
    return Claim(text, bool(np.median(shares) <= MAX_OVERHEAD), evidence, sampled=True)
