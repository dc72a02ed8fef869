"""The best k: by search, in closed form, and as n grows."""

import heapq
import math

import numpy as np

from ..errors import checked_float, checked_int
from ..models.distributions import BiModal, Exponential, Pareto
from ..models.service import ServiceModel
from .jobs import MAX_WORKERS, JobTime, check_model
from .rules import AnyK
from .tasks import task_distribution


def best_k(model: ServiceModel, n: int, divisors_only: bool = False) -> int:
    """The k in 1..n whose MDS code has the least expected time. A tie with splitting goes to splitting.

    Additive times other than the exponential have only the divisors of n to choose from.
    """
    check_model(model)
    n = checked_int("the number of workers", n, 1, MAX_WORKERS)
    ks = range(1, n + 1) if model.allows(0.5) and not divisors_only else _divisors(n)

    def bound(low: int, high: int) -> float:
        """A lower bound on the time of each k from ks[low] to ks[high]: the fewest results, of the smallest tasks."""
        return JobTime([task_distribution(model, n / ks[high])], AnyK(n, ks[low])).mean

    # Branch and bound: the span of k with the lowest bound is halved, until none can beat the best so far.
    last = len(ks) - 1
    best, best_time = n, bound(last, last)
    spans = [(bound(0, last), 0, last)]
    while spans and spans[0][0] < best_time * (1 - 1e-11):
        time, low, high = heapq.heappop(spans)
        if low == high:
            best, best_time = ks[low], time
            continue
        middle = (low + high) // 2
        for span in (low, middle), (middle + 1, high):
            heapq.heappush(spans, (bound(*span), *span))
    if best_time == math.inf:
        raise ValueError(f"the expected time is infinite at every k: {n} workers are too few for this tail")
    return best


def _divisors(n: int) -> list[int]:
    small = [k for k in range(1, math.isqrt(n) + 1) if n % k == 0]
    return sorted({*small, *(n // k for k in small)})


def closed_form_k(model: ServiceModel, n: int) -> float:
    """The real-valued optimum of Peng, Soljanin and Whiting's theorems.

    For exponential times (server or data scaling) and Pareto times (server), `best_k` is its floor or its
    ceiling. For bi-modal times (server or data) it is the optimum as n grows, and k must stay a little below.
    """
    check_model(model)
    n = checked_int("the number of workers", n)
    match model.distribution, model.scaling:
        case Exponential(mean=0), _:
            return float(n)
        case Exponential(), "server":
            return 1.0
        case Exponential(mean=mean), "data":
            d = model.delta / mean
            return max(1.0, n * 2 / (1 + math.sqrt(1 + 4 / d))) if d else 1.0  # n(√(d + d²/4) − d/2)
        case Pareto(alpha=alpha), "server":
            return max(1.0, (alpha * n - 1) / (alpha + 1))
        case BiModal(slow=slow, probability=chance, fast=fast), "server":
            return n * (1 - chance) if fast < slow * (1 - chance) else float(n)
        case BiModal(slow=slow, probability=chance, fast=fast), "data":
            return n * (1 - chance) if model.delta * chance < (slow - fast) * (1 - chance) else float(n)
    raise ValueError(
        f"{model.distribution.name} times under {model.scaling} scaling have no closed form. Use best_k."
    )


def large_n_time(model: ServiceModel, rate: float) -> float:
    """The limit of `expected_time` as n grows with k/n = `rate`: that quantile of a task's time."""
    check_model(model)
    task = task_distribution(model, 1 / checked_float("rate", rate, positive=True, most=1))
    if rate == 1 and task.atoms is None:
        return math.inf
    # Where the rate is exactly the share of fast tasks, half of the jobs wait for a slow one.
    return float(task.isf(np.minimum((1 - rate) * np.array([1 - 1e-12, 1 + 1e-12]), 1)).mean())
