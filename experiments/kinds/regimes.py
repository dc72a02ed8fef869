"""Which strategy is best as straggling grows: Table I of Peng, Soljanin and Whiting."""

import itertools

import msgspec
import numpy as np
from harness.lab import Lab
from harness.results import Claim, Panel, Result, Row

import coded_exec as ce

from .base import SYMBOLS, Kind, Parameters, describe, divisors, model_of


class Sweep(msgspec.Struct, forbid_unknown_fields=True):
    fixed: Parameters
    vary: str
    span: tuple[float, float]
    order: str

    @property
    def linear(self) -> bool:
        return self.vary == "probability"

    def best(self, n: int, steps: int) -> dict[float, int]:
        values = (np.linspace if self.linear else np.geomspace)(*self.span, steps)
        return {v: ce.best_k(model_of(self.fixed | {self.vary: v}), n, divisors_only=True) for v in values}


def order_of(ks, n: int) -> str:
    """R for replication, S for splitting and C for coding, each once for a run of values."""
    return " → ".join(letter for letter, _ in itertools.groupby({1: "R", n: "S"}.get(k, "C") for k in ks))


class Regimes(Kind):
    sweeps: list[Sweep]
    n: int = 12
    steps: int = 40

    def result(self, lab: Lab) -> Result:
        panels, claims = [], []
        for sweep in self.sweeps:
            best, name = sweep.best(self.n, self.steps), describe(sweep.fixed)
            order, symbol = order_of(best.values(), self.n), SYMBOLS.get(sweep.vary, sweep.vary)
            rows = [Row("", "theory", value, k) for value, k in best.items()]
            axes = {
                "logx": not sweep.linear,
                "logy": True,
                "yticks": divisors(self.n),
                "ylim": (0.85, 1.2 * self.n),
            }
            xlabel = (
                f"{symbol} (straggling grows to the {'right' if sweep.span[0] < sweep.span[1] else 'left'})"
            )
            panels.append(Panel(f"{name}: {order}", xlabel, "best k", rows, **axes))
            text = f"{name}: as {symbol} goes from {sweep.span[0]:g} to {sweep.span[1]:g}, {sweep.order}"
            claims.append(Claim(text, order == sweep.order, order))
        return Result(panels, claims)
