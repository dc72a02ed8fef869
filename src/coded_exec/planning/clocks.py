"""Allows for times from a coarse clock, whose step is not small beside them."""

import numpy as np

from ..models.distributions import Floats
from .formatting import seconds

_FEW_STEPS = 5  # a clock is too coarse if the median time is at most this many of its steps


def allow_for_clock(times: Floats, finished: Floats) -> tuple[Floats, tuple[str, ...]]:
    """The times, with any that a coarse clock cut to 0 raised to one step, and a warning if one is due.

    `finished` holds the times of the tasks that were not stopped, from which the clock's step is found.
    """
    values, zeros = np.unique(finished), float(np.mean(finished == 0))
    if len(values) < 2:
        return times, ()
    step = float(np.diff(values[:2])[0]) if zeros else float(np.diff(values).min())
    # Only the shortest times are checked. If they were rounded when printed, longer ones drift off the step.
    steps = values[values <= _FEW_STEPS * step] / step
    on_steps = np.allclose(steps, steps.round(), rtol=0.07, atol=0)
    remedy = "Measure with a finer clock, such as time.perf_counter."
    if on_steps and np.median(finished) <= _FEW_STEPS * step:
        raised = f"The {zeros:.0%} that are 0 count as one step. " if zeros else ""
        return np.where(times == 0, step, times), (
            f"The times come in steps of {seconds(step)}, which is too coarse to show how tasks differ, so the "
            f"plan may rest on rounding. {raised}{remedy}",
        )
    warning = f"{zeros:.0%} of the times are 0, and the plan takes those tasks as instant. {remedy}"
    return times, (warning,) if zeros > 0.01 else ()
