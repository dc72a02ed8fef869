"""What an experiment hands back: rows to plot and store, and claims."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Row:
    """One line of a CSV. A measured row's `limit` is what its own draws give with no overhead."""

    series: str
    source: Literal["theory", "asymptote", "simulated", "measured", "trace"]
    x: float
    y: float
    margin: float | None = None
    interval_trusted: bool | None = None
    jobs: int | None = None
    theory: float | None = None
    limit: float | None = None
    unit_seconds: float | None = None
    median_limit_ms: float | None = None
    median_overhead: float | None = None
    misses_theory_through: Literal["overhead", "draws"] | None = None
    setting: str = ""
    note: str = ""


@dataclass(frozen=True)
class Panel:
    title: str
    xlabel: str
    ylabel: str
    rows: Sequence[Row]
    logx: bool = True
    logy: bool | None = None  # by default, if the values span much
    xticks: Sequence[float] = ()
    yticks: Sequence[float] = ()
    ylim: tuple[float | None, float | None] = (None, None)
    xnames: dict[float, str] = field(default_factory=dict)  # for ticks that are not numbers


@dataclass(frozen=True)
class Claim:
    """`holds` is None where there is nothing to judge by. A `sampled` claim rests on random jobs."""

    text: str
    holds: bool | None
    evidence: str
    sampled: bool = False


@dataclass(frozen=True)
class Result:
    panels: Sequence[Panel]
    claims: Sequence[Claim] = field(default_factory=list)
