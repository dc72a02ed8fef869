"""The driver's CPU time for each worker of a near-empty job, and the simulator's speed."""

import math
import tempfile
import time
from statistics import median

import numpy as np
from rows import at_most, show

import coded_exec as ce
from coded_exec.codes.layout import layout
from coded_exec.scheduling.dispatcher import Dispatcher
from coded_exec.scheduling.job import JobSpec
from coded_exec.scheduling.supervisor import WorkerStatus


def cpu_time(call, *arguments):
    start = time.process_time()
    call(*arguments)
    return time.process_time() - start


def master(jobs=200):
    rng = np.random.default_rng(0)
    matrix, x = rng.standard_normal((180, 100)), rng.standard_normal(100)

    def run(coded):
        results = [coded @ x for _ in range(jobs)]
        assert np.allclose(results, matrix @ x)

    with (
        tempfile.NamedTemporaryFile() as log,
        ce.Cluster(12, log=log.name) as few,
        ce.Cluster(60, log=log.name) as many,
    ):
        matrices = {12: few.encode(matrix, 9), 60: many.encode(matrix, 45)}
        laps = [[cpu_time(run, coded) / jobs / n for n, coded in matrices.items()] for _ in range(9)]
    small, large = map(median, zip(*laps, strict=True))
    yield at_most("the master's CPU time per worker, (60,45)", large, small, "(12,9)", 1.3)


def dispatching(n):
    """The dispatcher alone, with every worker answering at once."""
    dispatcher, code, policy, jobs = Dispatcher(n), layout(None, n, 3 * n // 4), ce.Immediately(), 24_000 // n
    dispatcher.keys.add(1)
    for worker in range(n):
        dispatcher.changed(WorkerStatus(worker, link=1, loaded=frozenset([1])), 0.0)
    start = time.process_time()
    for _ in range(jobs):
        dispatcher.submit(spec := JobSpec(1, code, policy), 0.0)
        for worker in range(n):
            dispatcher.pieces(worker, spec.job_id, 0, 1, 0.0, 0.0)
        assert dispatcher.actions[-1].job.outcome == "done"
        dispatcher.actions.clear()
    return (time.process_time() - start) / jobs / n


def dispatcher():
    small, large = map(median, zip(*[(dispatching(12), dispatching(1000)) for _ in range(9)], strict=True))
    yield at_most("the dispatcher's time for each worker, 1,000 simulated workers", large, small, "12", 1.3)


def simulator():
    model = ce.ServiceModel(ce.Exponential(1))
    rate = 12 * 5000 / median(cpu_time(ce.simulate, model, 12, 6, 5000) for _ in range(5))
    yield "simulator, (12,6)", f"{rate:,.0f} tasks a second", "≥ 100,000", rate >= 100_000
    laps = [[cpu_time(ce.simulate, model, n, n // 2, 5) / 5 for n in (2000, 20_000)] for _ in range(7)]
    small, large = map(median, zip(*laps, strict=True))
    n_log_n = round(10 * math.log(20_000) / math.log(2000), 1)
    yield at_most("simulator, a job on 20,000 workers", large, small, "2,000 workers", n_log_n)


def measure():
    yield from simulator()
    yield from dispatcher()
    yield from master()


if __name__ == "__main__":
    show(measure())
