"""What a job costs when there is next to nothing to compute, against Ray, Dask and MPI on 12 workers."""

import tempfile
from statistics import mean, median

import numpy as np
from peers import MPI, Coded, Dask, Field, NumPy, Ray, injecting
from rows import at_most, faster, show

import coded_exec as ce

MODEL = ce.ServiceModel(ce.Exponential(1), "data", delta=1)


def near_empty(field, rng):
    field.load(rng.standard_normal((12, 1000)))
    times = field.race(
        rng.standard_normal(1000), lambda name: 30 if name in ("Ray", "Dask", "calls") else 300, rounds=9
    )
    times = {name: median(taken) for name, taken in times.items()}
    for ours in ("(12,12)", "(12,9)"):
        case = f"near-empty job, {ours}, logging on"
        yield faster(case, times[ours], times["Ray"], "Ray actors", 15)
        if "Dask" in times:
            yield faster(case, times[ours], times["Dask"], "Dask actors", 30)
        if "MPI" in times:
            yield at_most(case, times[ours], times["MPI"], "MPI", 1.5 if ours == "(12,12)" else 2)
    yield at_most("near-empty job, no k", times["no k"], times["(12,12)"], "(12,12)", None)
    yield at_most(case, times[ours], times["NumPy"], "NumPy in one process", None)
    yield at_most(
        'near-empty job, (12,12), `transport="ray"`', times["calls"], times["Ray"], "Ray actors", None
    )


def submitted(field, rng):
    """Compares the throughput of eight jobs in flight with that of one, which is the default."""
    x, rates = rng.standard_normal(1000), {"in flight": [], "(12,12)": []}
    for _ in range(5):
        for name, laps in rates.items():
            with field.turn(name) as peer:
                laps.append(peer.rate(x, 1000))
    eight, one = map(median, rates.values())
    measured = f"{eight / one:.3g}× the rate at `in_flight=1` ({eight:,.0f} jobs a second against {one:,.0f})"
    yield "1,000 submitted near-empty jobs, (12,12), `in_flight=8`", measured, "", True


def same_draws(field, cluster, rng, jobs=40):
    """The peers split the job 12 ways, and so wait for the slowest."""
    stragglers = ce.Stragglers(MODEL, unit=0.02)
    delays = [record.drawn for record in ce.simulate(stragglers, 12, 12, jobs)]
    names = ["(12,9)", "Ray", "Dask", "MPI"]
    times = field.race(rng.standard_normal(1000), jobs, 1, names, injecting(cluster, stragglers), delays)
    ours = mean(times.pop("(12,9)"))
    for name, taken in times.items():
        yield faster(
            "injected 20 ms × (s + Exp(1)), (12,9), mean", ours, mean(taken), f"uncoded {name}", None
        )


def large_vector(field, rng):
    names = ["(12,12)", "Ray"]
    field.load(rng.standard_normal((12, 1_000_000)), names)
    times = field.race(rng.standard_normal(1_000_000), 20, 7, names)
    yield at_most("x of 8 MB, 12 workers", *(median(times[name]) for name in names), "Ray with `ray.put`", 1)


def measure():
    rng = np.random.default_rng(0)
    with (
        tempfile.NamedTemporaryFile() as log,
        ce.Cluster(12, log=log.name) as cluster,
        ce.Cluster(12, log=log.name, transport="ray") as over_calls,
        ce.Cluster(12, log=log.name, in_flight=8) as several,
        Field() as field,
    ):
        field.add("(12,12)", Coded, cluster, 12)
        field.add("(12,9)", Coded, cluster, 9)
        field.add("calls", Coded, over_calls, 12)
        field.add("no k", Coded, cluster, None)
        field.add("in flight", Coded, several, 12)
        field.add("NumPy", NumPy)
        field.add("Ray", Ray, 12)
        field.add("Dask", Dask, 12, needs="distributed")
        field.add("MPI", MPI, 12, needs="mpi4py")
        yield from near_empty(field, rng)
        yield from submitted(field, rng)
        yield from same_draws(field, cluster, rng)
        yield from large_vector(field, rng)


if __name__ == "__main__":
    show(measure())
