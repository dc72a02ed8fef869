"""The executor, with four processes, against joblib's loky, a Ray actor, and itself without backups."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import joblib
import psutil
import ray
from rows import at_most, show

import coded_exec as ce

N = 4


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(rounds, *works):
    """They take turns, so that a change in the machine's load falls on all of them."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def double(item):
    return 2 * item


def rates(pool):
    for count in 10_000, 100_000:
        expected = [double(item) for item in range(count)]

        def through(backend, count=count, expected=expected):
            calls = (joblib.delayed(double)(item) for item in range(count))
            assert joblib.Parallel(N, backend=backend)(calls) == expected

        def mapped(count=count, expected=expected):
            assert list(pool.map(double, range(count))) == expected

        works = mapped, lambda: through("coded_exec"), lambda: through("loky")
        medians(2 if count == 10_000 else 0, *works)
        *ours, loky = medians(11 if count == 10_000 else 3, *works)  # joblib polls, so a short run is noisy
        for way, taken in zip(("`map`", "joblib"), ours, strict=True):
            measured = (
                f"{loky / taken:.3g}× loky's rate ({count / taken:,.0f} a second against {count / loky:,.0f})"
            )
            yield f"{count:,} trivial items through {way}", measured, "≥ 0.5×", loky >= 0.5 * taken


def round_trips(pool):
    @ray.remote(num_cpus=0)
    class Plain:
        def double(self, item):
            return 2 * item

    actor = Plain.remote()
    works = lambda: pool.submit(double, 1).result(), lambda: ray.get(actor.double.remote(1))
    # In runs, since a call is slower just after one to another process.
    runs = [[medians(50, work)[0] for work in works] for _ in range(21)][1:]
    ray.kill(actor)
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    yield at_most("one `submit().result()`", ours, theirs, "a Ray actor call", 1.3)


def grid_search():
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    X, y = load_digits(return_X_y=True)

    def fit_time(gamma):
        return medians(3, lambda: SVC(gamma=gamma).fit(X[:1437], y[:1437]).score(X[1437:], y[1437:]))[0]

    # A narrower kernel takes longer, so the fit of 50 ms is found among these.
    fits = {gamma: fit_time(gamma) for gamma in (0.0002, 0.0005, 0.0006, 0.0007, 0.0008, 0.001, 0.0015)}
    gamma, fit = min(fits.items(), key=lambda pair: abs(pair[1] - 0.05))
    search = GridSearchCV(SVC(gamma=gamma), {"C": [1, 2, 3, 5, 10, 20, 30, 50]}, cv=5)

    def through(backend):
        with joblib.parallel_config(backend=backend, n_jobs=N):
            search.fit(X, y)

    works = lambda: through("coded_exec"), lambda: through("loky")
    medians(2, *works)
    yield at_most(
        f"a quiet `GridSearchCV` of 40 fits of {fit * 1e3:.0f} ms", *medians(7, *works), "loky", 1.1
    )


def stalls(pool, plain):
    def work(marker):
        import scipy.linalg  # noqa: F401

        try:
            Path(marker).unlink()
        except OSError:
            time.sleep(0.05)
        else:
            time.sleep(1)

    def step(executor, stall=True):
        with tempfile.TemporaryDirectory() as folder:
            markers = [f"{folder}/{item}" for item in range(N)]
            if stall:
                Path(markers[1]).touch()
            list(executor.map(work, markers))

    for executor in pool, plain:
        medians(5, lambda executor=executor: step(executor, stall=False))
    warm = time.perf_counter() + 10
    while time.perf_counter() < warm:  # the spares start, and import
        step(pool)
    ours = statistics.mean(seconds(lambda: step(pool)) for _ in range(40))
    theirs = statistics.mean(seconds(lambda: step(plain)) for _ in range(3))
    yield at_most("steps of 4 × 50 ms, one item of each stalls 1 s", ours, theirs, "no backups", 0.18)


def slow_data(plain, log):
    def work(item):
        """Computes, so that a needless copy takes a core from the others."""
        end = time.process_time() + (0.2 if item % 10 == 9 else 0.02)
        while time.process_time() < end:
            pass

    def call(executor):
        return lambda: list(executor.map(work, range(40)))

    medians(3, call(plain))
    advice = ce.plan([record for record in ce.read_log(log) if record.k == 40], workers=N).backup
    for policy in dict.fromkeys([ce.Speculative(), advice or ce.After(0.03)]):
        with ce.Executor(N, backup=policy) as pool:
            medians(2, call(pool))
            # The third call and the next two, each beside one without backups.
            ours, theirs = medians(3, call(pool), call(plain))
        yield at_most(
            f"40 items, every tenth 10× slower by its data, `{type(policy).__name__}`",
            ours,
            theirs,
            "no backups",
            1.05,
        )


def peak_memory(count):
    """Of a process of its own, while it streams."""
    process, peak = psutil.Process(), 0
    with tempfile.TemporaryDirectory() as folder, ce.Executor(N, log=f"{folder}/log.jsonl") as pool:
        for number, result in enumerate(pool.imap(double, (str(item) * 10 for item in range(count)))):
            if number % 1000 == 0:
                assert result == str(number) * 20
                peak = max(peak, process.memory_info().rss)
    return peak


def memory():
    small, large = (int(subprocess.check_output([sys.executable, __file__, str(n)])) for n in (10**5, 10**6))
    measured = f"{large / small:.3g}× that of 100,000 ({large / 1e6:.0f} MB against {small / 1e6:.0f} MB)"
    yield "the driver's memory, 1,000,000 streamed items", measured, "≤ 1.2×", large <= 1.2 * small


def measure():
    ce.register_joblib()
    with tempfile.TemporaryDirectory() as folder:
        log = f"{folder}/log.jsonl"
        with ce.Executor(N, backup=None, log=log) as plain:
            with ce.Executor(N) as pool:
                yield from rates(pool)
                yield from round_trips(pool)
                yield from grid_search()
                yield from stalls(pool, plain)
            yield from slow_data(plain, log)
    yield from memory()


if __name__ == "__main__":
    if sys.argv[1:]:
        print(peak_memory(int(sys.argv[1])))
    else:
        show(measure())
