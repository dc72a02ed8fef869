"""Statements of the two papers that computation refutes. Each claim is the paper's, so none should hold."""

import math
from collections.abc import Iterator

from harness.lab import Lab
from harness.results import Claim, Result

import coded_exec as ce

from .base import Kind, divisors
from .growth import replication_bound
from .queues import with_mean
from .regimes import Sweep, order_of


def _best(where: str, text: str, model: ce.ServiceModel, n: int, claimed: list[int], ks=None) -> Claim:
    times = {k: ce.expected_time(model, n, k) for k in ks or divisors(n)}
    best, theirs = min(times, key=times.get), min(claimed, key=times.get)
    evidence = f"k = {best} takes {times[best]:.5g} and k = {theirs} takes {times[theirs]:.5g}"
    return Claim(f"{where}: {text}", best in claimed, evidence)


def _bimodal(slow: float, probability: float, scaling: str = "server", delta: float = 0) -> ce.ServiceModel:
    return ce.ServiceModel(ce.BiModal(slow, probability), scaling, delta)


def _peng() -> Iterator[Claim]:
    additive = ce.ServiceModel(ce.Exponential(1), "additive")
    n = 10_000
    printed = math.exp(math.lgamma(n + 1) / n) * math.gamma(1 + 1 / n) * n ** (-1 / n)
    exact = ce.expected_time(additive, n, 1)
    text = "psw eq. 7: it estimates replication's time for large n (within 10% at n = 10,000)"
    yield Claim(text, math.isclose(printed, exact, rel_tol=0.1), f"it gives {printed:.0f} for {exact:.0f}")

    model = ce.ServiceModel(ce.Exponential(1), "data", 1)
    real, best = ce.closed_form_k(model, 12), ce.best_k(model, 12, divisors_only=True)
    text = "psw Theorem 2: the best k that divides n is the floor or ceiling of its formula (n = 12, Δ = W)"
    yield Claim(text, abs(best - real) < 1, f"the formula gives {real:.3g}, and the best divisor is {best}")
    text = "splitting is best when B ≤ 2, read for any k (n = 12, B = 2, ε = 0.1)"
    yield _best("psw Proposition 1", text, _bimodal(2, 0.1), 12, [12], range(1, 13))

    text = "replication is best without a shift (Weibull of shape 2, n = 12)"
    yield _best("psw Conjecture 1", text, ce.ServiceModel(ce.Weibull(1, 2)), 12, [1])
    text = "replication is not best with a shift (bi-modal, B = 100, ε = 0.6, n = 12)"
    yield _best("psw Conjecture 1", text, _bimodal(100, 0.6), 12, [2, 3, 4, 6, 12])
    text = "some k ≥ 2 beats replication (additive bi-modal, B = 1000, ε = 0.05, n = 4)"
    yield _best("psw Conjecture 2", text, _bimodal(1000, 0.05, "additive"), 4, [2, 4])
    yield _best(
        "psw Conjecture 3", "some k ≥ 2 beats replication (additive exponential, n = 3)", additive, 3, [3]
    )

    text = "splitting is best when Δ is far below the mean of X (Fig. 8's model at Δ = 0.02)"
    yield _best("psw Section V-B", text, ce.ServiceModel(ce.Pareto(5, 3), "data", 0.02), 12, [12])
    ks = [ce.best_k(_bimodal(slow, 0.6), 12, divisors_only=True) for slow in (5, 10, 15, 100)]
    text = "psw text on Fig. 12: the best rate rises with B"
    yield Claim(text, ks == sorted(ks), f"the best k at B = 5, 10, 15, 100 is {ks}")
    for slow in 30, 60:
        yield _best(
            "psw text on Fig. 15", f"k = 6 is best at B = {slow}", _bimodal(slow, 0.6, "data", 5), 12, [6]
        )
    yield _best(
        "psw text on Fig. 18", "rate ½ is best for B ≤ 106 (B = 5)", _bimodal(5, 0.4, "additive"), 12, [6]
    )

    sweep = Sweep({"law": "bimodal", "slow": 200}, "probability", (1e-4, 0.999), "S → C → S")
    order = order_of(sweep.best(12, 50).values(), 12)
    yield Claim(
        f"psw Table I: bi-modal times go {sweep.order} (server, B = 200)", order == sweep.order, order
    )
    pareto = ce.Pareto(1, 4.5)
    bound, exact = (
        replication_bound(pareto, 1, 2),
        ce.expected_time(ce.ServiceModel(pareto, "additive"), 2, 1),
    )
    text = "psw Theorem 7: its lower bound is valid at small n too (n = 2, α = 4.5, η = 1)"
    yield Claim(text, bound <= exact, f"it gives {bound:.4g} for a true {exact:.3g}")


def _hirai() -> Iterator[Claim]:
    def queue(family: str, shape: float, m: int, after: float | None):
        return ce.backup_queue(with_mean(family, shape), 2 * m, 3e7, 3e-8, after)

    def gain(family: str, shape: float, m: int) -> float:
        return queue(family, shape, m, 0).mean_response / queue(family, shape, m, None).mean_response

    first, last = (gain("weibull", 0.25, m) for m in (1, 10_000))
    evidence = f"W of B over N runs from {first:.2g} at M = 1 to {last:.2g} at M = 10,000"
    yield Claim("hmkt text on Fig. 14: the ratio is nearly constant (α = 0.25)", last < 2 * first, evidence)
    yield Claim("hmkt: backups do not help at small M (α = 0.25)", first >= 1, evidence)
    first, last = (gain("pareto", 2.007, m) for m in (1, 750))
    evidence = f"it runs from {first:.2g} at M = 1 to {last:.2g} at M = 750"
    yield Claim("hmkt text on Fig. 15: the ratio falls with M (β = 2.007)", last < first, evidence)
    cost = queue("weibull", 1, 6, 0).total_processing / queue("weibull", 1, 6, None).total_processing
    yield Claim(
        "hmkt: Model B costs more processing for α ≥ 1 (α = 1)", cost > 1 + 1e-9, f"B over N is {cost:.6f}"
    )
    slower = queue("pareto", 2.007, 10_000, 2).mean_response / queue("pareto", 2.007, 10_000, 0).mean_response
    text = "hmkt: Model B stands in for delayed backups (within 10% at M = 10,000, β = 2.007, ξ = 2)"
    yield Claim(text, slower < 1.1, f"delayed backups respond {slower - 1:.0%} later")

    terms = [(-1) ** (j - 1) * math.comb(100, j) / j for j in range(1, 101)]
    exact = ce.backup_queue(ce.Weibull(1, 1), 100, 100, 0).mean_service
    text = "hmkt: the alternating sum for g₁ can be evaluated as printed, in float64 (Model N, α = 1, M = 50)"
    yield Claim(
        text, math.isclose(sum(terms), exact, rel_tol=0.01), f"it gives {sum(terms):.3g} for {exact:.4g}"
    )


class Errata(Kind):
    def result(self, lab: Lab) -> Result:
        return Result([], [*_peng(), *_hirai()])
