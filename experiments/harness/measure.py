"""Runs trials as real matrix-vector jobs, and checks every product."""

from __future__ import annotations  # naming ce.Cluster would import Ray, which a redraw does not need

import contextlib
import gc
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import coded_exec as ce

from .lab import Lab
from .trials import Trial

ROWS, COLUMNS = 240, 32  # small, so that the injected time is nearly all of a task's time
WRONG = "wrong-product.txt"


class Problem:
    """Whole numbers, so that NumPy's product is exact and every code can take them."""

    def __init__(self, log: Path, rows: int = ROWS, columns: int = COLUMNS, dtype: type = float) -> None:
        self._log, self._rng = log, np.random.default_rng(0)
        self.matrix = self._rng.integers(-9, 10, (rows, columns), dtype=np.int8).astype(dtype)

    def cases(self, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Vectors with their products, all worked out before any job is timed."""
        vectors = self._rng.integers(-9, 10, (count, self.matrix.shape[1])).astype(self.matrix.dtype)
        return zip(vectors, vectors @ self.matrix.T, strict=True)

    def check(self, result, expected: np.ndarray) -> None:
        if not np.allclose(result.value, expected, rtol=0, atol=1e-4):
            text = (
                f"job {result.record.job} of {result.record.name}, k={result.record.k}, gave a wrong product"
            )
            # The job is in the log already, and a resumed run must not take it for a good one.
            self._log.with_name(WRONG).write_text(text)
            raise ce.AccuracyError(text)


class Resumed(ce.Stragglers):
    """The same draws from job `first` on, for a matrix that counts from 0."""

    def __init__(self, stragglers: ce.Stragglers, first: int) -> None:
        super().__init__(stragglers.model, stragglers.unit, stragglers.seed)
        self._first = first

    def times(self, job: int, *arguments, **options):
        return super().times(job + self._first, *arguments, **options)


def measure(lab: Lab, address: str | None) -> None:
    """Runs the planned jobs that the log lacks."""
    left = {
        t.key: (t, len(lab.records(t))) for t in lab.trials.values() if len(lab.records(t)) < len(t.ideal)
    }
    ordered = sorted(left.values(), key=lambda work: work[0].point.n)
    seconds = sum(trial.seconds(first) for trial, first in ordered)
    if ordered:
        print(f"Measuring {len(ordered)} points, whose draws add up to {seconds / 60:.1f} min.")
    for n, group in itertools.groupby(ordered, lambda work: work[0].point.n):
        work = list(group)
        try:
            cluster = ce.Cluster(n, log=lab.log, address=address, timeout=600 + seconds)
        except ce.NotEnoughWorkers as error:
            print(f"Not measuring at n = {n}: {error}")
            continue
        with cluster:
            for code in dict.fromkeys(trial.point.code for trial, _ in work):
                _warm_up(cluster, _problem(lab, code), code)
            gc.freeze()  # or the collector would go through all the plan's records in the middle of a job
            for name, part in itertools.groupby(work, lambda work: work[0].point.name):
                print(f"  {name}, on {n} workers")
                _run_all(cluster, lab, list(part))
    lab.read()


def _problem(lab: Lab, code: str) -> Problem:
    return Problem(lab.log, dtype=np.int64 if code == "reed-solomon" else float)


def _warm_up(cluster: ce.Cluster, problem: Problem, code: str) -> None:
    """A code's first jobs import modules and compile kernels, on the workers and in the decoder."""
    n = len(cluster.workers)
    cluster.stragglers = ce.Stragglers(ce.ServiceModel(ce.Exponential(1)), unit=0.005)
    for k in {n, max(1, n // 2)}:
        with cluster.encode(problem.matrix, k, code=code, name="warm-up") as matrix:
            for x, expected in problem.cases(3):
                problem.check(matrix.run(x), expected)


def _run_all(cluster: ce.Cluster, lab: Lab, work: list[tuple[Trial, int]]) -> None:
    matrices = {}
    with contextlib.ExitStack() as stack:
        for trial, first in work:
            point, problem = trial.point, _problem(lab, trial.point.code)
            options = point.options(trial.unit) | {"name": trial.name}
            if (recipe := tuple(options.items())) not in matrices:
                matrices[recipe] = stack.enter_context(cluster.encode(problem.matrix, **options))
            cluster.stragglers = Resumed(trial.stragglers, first)
            if point.arrival_rate is None:
                for x, expected in problem.cases(len(trial.ideal) - first):
                    problem.check(matrices[recipe].run(x), expected)
            else:
                _stream(matrices[recipe], problem, [job.arrived * trial.unit for job in trial.ideal[first:]])


def _stream(matrix: ce.CodedMatrix, problem: Problem, arrivals: list[float]) -> None:
    """Submits each job at its time of arrival, however long the queue is."""
    cases, submitted = problem.cases(len(arrivals)), []
    origin = time.perf_counter() - arrivals[0]
    for arrival, (x, expected) in zip(arrivals, cases, strict=True):
        time.sleep(max(0, origin + arrival - time.perf_counter()))
        submitted.append((matrix.submit(x), expected))
    for future, expected in submitted:
        problem.check(future.result(), expected)
