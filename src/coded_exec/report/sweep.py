"""The table that `coded-exec run` prints. It has a row for each k, where the k of None is the product with no k."""

import math
from collections.abc import Mapping

from rich import box
from rich.table import Table

from .groups import JobGroup, margin, milliseconds


def table(runs: Mapping[int | None, JobGroup], errors: Mapping[int | None, float]) -> Table:
    rows = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("k", "mean ms (95%)", "p99 ms", "theory ms", "overhead ms", "worst error"):
        rows.add_column(heading, justify="right", overflow="fold")
    for k, jobs in runs.items():
        mean, p99, theory, overhead = map(milliseconds, (jobs.mean, jobs.p99, jobs.theory, jobs.overhead))
        if math.isfinite(jobs.margin):
            mean += f" ± {milliseconds(jobs.margin)}"
        if jobs.limit and jobs.overhead is not None:
            overhead += f" ({jobs.overhead / jobs.limit:.1%})"
        rows.add_row(str(k or "no k"), mean, p99, theory, overhead, f"{errors[k]:.0e}" if errors[k] else "0")
    return rows


def verdict(runs: Mapping[int | None, JobGroup]) -> str:
    """Names the best k. The runs had the same luck, so their differences are judged job by job."""
    fixed = {k: jobs for k, jobs in runs.items() if k is not None}
    if not fixed:
        return "Only the product with no k was run."
    best = min(fixed, key=lambda k: fixed[k].mean)
    text = f"Best k: {best}"
    gaps = {k: jobs.times - fixed[best].times for k, jobs in fixed.items() if k != best}
    if close := [str(k) for k, gap in gaps.items() if gap.mean() <= margin(gap)]:
        text += f", though these jobs do not tell it from {' or '.join(close)}"
    theory = {k: mean for k, jobs in fixed.items() if (mean := jobs.theory) is not None}
    if len(fixed) == 1:
        text += ", the only one run"
    elif len(theory) == len(fixed):
        text += f". Theory's best: {min(theory, key=lambda k: theory[k])}"
    if no_k := runs.get(None):
        tolerate, ratio = no_k.first.n - no_k.first.k, no_k.mean / fixed[best].mean
        text += f". With no k and tolerate={tolerate}, jobs took {ratio:.2f}× as long as at the best k"
    return f"{text}."
