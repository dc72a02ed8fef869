"""The table that `coded-exec run` prints: one row for each k, and under the key None, one for no k."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from ..records import Record
from .summary import margin, summarise


def _ms(seconds: float | None) -> str:
    return "–" if seconds is None else f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1}f}"


def _label(k: int | None) -> str:
    return "no k" if k is None else str(k)


def table(runs: Mapping[Any, Sequence[Record]], errors: Mapping[Any, float]) -> Table:
    rows = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("k", "mean ms (95%)", "p99 ms", "theory ms", "overhead ms", "worst error"):
        rows.add_column(heading, justify="right", overflow="fold")
    for k, records in runs.items():
        row = summarise(records)
        mean = _ms(row.mean) + (f" ± {_ms(row.margin)}" if math.isfinite(row.margin) else "")
        share = f" ({row.overhead / row.limit:.1%})" if row.limit and row.overhead is not None else ""
        error = f"{errors[k]:.0e}" if errors[k] else "0"
        rows.add_row(_label(k), mean, _ms(row.p99), _ms(row.theory), _ms(row.overhead) + share, error)
    return rows


def verdict(runs: Mapping[Any, Sequence[Record]]) -> str:
    """Names the best k. The runs had the same luck, so their differences are judged job by job."""
    times = {k: np.array([record.elapsed for record in records]) for k, records in runs.items()}
    if (adaptive := times.pop(None, None)) is not None:
        if not times:
            return "Only the product with no k was run."
        fixed = {k: runs[k] for k in times}
        ratio = adaptive.mean() / min(each.mean() for each in times.values())
        tolerate = runs[None][0].n - runs[None][0].k
        return f"{verdict(fixed)} With no k and tolerate={tolerate}, jobs took {ratio:.2f}× as long as at the best k."
    best = min(times, key=lambda k: times[k].mean())
    text = f"Best k: {best}"
    if len(times) == 1:
        return f"{text}, the only one run."
    gaps = {k: times[k] - times[best] for k in times if k != best}
    if close := [str(k) for k, gap in gaps.items() if gap.mean() <= margin(gap)]:
        text += f", though these jobs do not tell it from {' or '.join(close)}"
    theory = {k: mean for k, records in runs.items() if (mean := summarise(records).theory) is not None}
    if len(theory) == len(runs):
        text += f". Theory's best: {min(theory, key=lambda k: theory[k])}"
    return f"{text}."
