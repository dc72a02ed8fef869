"""Makes and reads pickles-0.1.0.xz: public objects as release 0.1.0 pickled them, and what each showed then.

`python pickles.py make` writes the archive. It must be run with that release installed, and never with later code.
`python pickles.py` loads the archive with whatever is installed, and prints what each object shows now, as JSON.
"""

import dataclasses
import importlib
import json
import lzma
import math
import operator
import pickle
import sys
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).with_name("pickles-0.1.0.xz")
PLAN_ATTRIBUTES = "workers strategy tolerate k code chunks time gain family scaling interval warnings details"


def shown(value):
    """What a user can see of an object, and what it does, as plain data."""
    import coded_exec as ce

    def times(model, **options):
        return [record.elapsed for record in ce.simulate(model, 4, 2, jobs=3, **options)]

    model = ce.ServiceModel(ce.Pareto(1, 2))
    if isinstance(value, list):
        return [shown(each) for each in value]
    if hasattr(value, "__name__"):  # a public class or function
        return value is getattr(ce, value.__name__)
    if isinstance(value, ce.Plan):
        attributes = {name: getattr(value, name) for name in PLAN_ATTRIBUTES.split()}
        return [repr(value), str(value), value.as_dict(), attributes]
    if isinstance(value, ce.Record):
        return [repr(value), value.started, value.busy, value.response]
    if isinstance(value, ce.Stragglers):
        return [value.description, value.seed, times(value)]
    if isinstance(value, ce.ServiceModel):
        return [repr(value), value.describe(), times(value), ce.best_k(value, 4)]
    if isinstance(value, ce.LinearCode):
        return [repr(value), value.generator.tolist(), times(model, code=value)]
    if isinstance(value, BaseException):
        return [[kind.__name__ for kind in type(value).__mro__], str(value)]
    if hasattr(value, "patience"):
        return [repr(value), value.describe(), value.patience([1, 2], 2), times(model, backup=value)]
    if hasattr(value, "isf"):
        return [
            repr(value),
            value.describe(),
            value.sf([1.5, 3]).tolist(),
            value.isf(np.array([0.3])).tolist(),
        ]
    if hasattr(value, "queue"):
        return [repr(value), value.quantile(0.9), value.sf([2, 9]).tolist(), shown(value.queue(0.01))]
    if hasattr(value, "record"):
        return [value.value.tolist(), shown(value.record)]
    if dataclasses.is_dataclass(value):
        fields = dataclasses.asdict(value)
        assert not fields.pop("restarts", 0)  # A `WorkerInfo` has gained this since.
        return [type(value).__name__, fields]
    return [repr(value), value("abc")] if callable(value) else value


def plans():
    """A plan of each strategy, from each kind of source."""
    import coded_exec as ce
    from coded_exec.files.traces import Trace

    def speeds(*factors):
        return ce.Stragglers.custom(lambda job, n, size, rng: size * rng.uniform(1, 1.1, n) * factors)

    def log(model, *ks, jobs=20):
        return [record for k in ks for record in ce.simulate(model, 4, k, jobs, seed=k)]

    def as_map(records):
        return [dataclasses.replace(record, kind="map", policy={"name": "never"}) for record in records]

    rng = np.random.default_rng(0)
    rare, heavy = [1.0] * 190 + [20.0] * 10, (1 + rng.pareto(1.5, 200)).round(2)
    names = np.array(list("abcd") * 20)
    pareto = ce.ServiceModel(ce.Pareto(1, 2))
    moving = ce.Stragglers.custom(
        lambda job, n, size, rng: size * rng.permutation([1, 1, 3, 3]) * rng.uniform(1, 1.01, n)
    )
    pausing = ce.Stragglers.custom(
        lambda job, n, size, rng: size * rng.uniform(1, 1.1, n) + (np.arange(n) == 2) * 20 * (job % 3 == 0)
    )
    mds, four = {"strategies": ["mds"], "scaling": "server"}, {"workers": 4, "scaling": "server"}
    return {
        "numbers, every scaling": ce.plan(heavy, 2),
        "splitting": ce.plan(rng.uniform(1, 1.1, 50), 4, **mds),
        "a quantile in a queue": ce.plan(rare, 4, quantile=0.9, arrival_rate=0.1, ks=[3], **mds),
        "hedged": ce.plan(rare, **four, strategies=["hedged"], max_busy=0.9, ks=[3]),
        "backups": ce.plan(rare, **four, strategies=["backups"], tolerate=1, ks=[2]),
        "chunks": ce.plan(heavy, **four, strategies=["chunks"], ks=[3]),
        "adaptive": ce.plan(ce.simulate(pareto, 4, jobs=20, tolerate=1), strategies=["adaptive"], ks=[3]),
        "a trace": ce.plan(Trace(rng.uniform(1, 1.1, 80) * np.where(names == "c", 4, 1), names), 4, **mds),
        "equal workers": ce.plan(log(pareto, 4, 2), ks=[3, 4]),
        "unequal workers": ce.plan(log(speeds(1, 1, 1, 5), 4, 2), ks=[3, 4]),
        "a silent worker": ce.plan(log(speeds(1, math.inf, 1, 1), 3), ks=[3], **mds),
        "a worker that pauses": ce.plan(log(pausing, 4, 2, jobs=60), ks=[3, 4], **mds),
        "a log that is trusted": ce.plan(log(moving, 4, 2, jobs=50), ks=[2, 3], **mds),
        "a sum": ce.plan(ce.simulate(speeds(1, 1, 1, 4), 4, jobs=10, tolerate=0, parts=8), ks=[3]),
        "a map": ce.plan(as_map(log(ce.ServiceModel(ce.BiModal(30, 0.1)), 4))),
        "a map of unequal items": ce.plan(as_map(log(speeds(1, 1, 1, 10), 4))),
    }


def others():
    import coded_exec as ce

    def private(name):
        module, _, name = f"coded_exec.{name}".rpartition(".")
        return getattr(importlib.import_module(module), name)

    kinds = [
        ce.Exponential(2),
        ce.Pareto(1, 3),
        ce.BiModal(9, 0.2),
        ce.Weibull(1, 0.7),
        ce.Empirical([1, 2, 9]),
    ]
    model, summed = ce.ServiceModel(kinds[1], "data", 0.5), ce.ServiceModel(kinds[0], "additive")
    code = ce.LinearCode([[1, 0], [2, 0], [0, 1], [3, 1]])
    stragglers = ce.Stragglers(model, unit=0.01, seed=3)
    records = [
        *ce.simulate(stragglers, 4, 2, jobs=1, chunks=2),
        *ce.simulate(model, 4, 2, jobs=1, code=code, backup=ce.After(1)),
        *ce.simulate(model, 4, jobs=1, tolerate=1, parts=8),
    ]
    errors = [ce.CodedExecError, ce.JobTimeout, ce.NotEnoughWorkers, ce.AccuracyError]
    errors += map(private, ["errors.NoTranspose", "files.parquet.MissingPackage"])
    errors += map(private, ["runtime.function_loop.BrokenPool", "worker.pickling.Unpicklable"])
    return {
        "distributions": kinds,
        "models": [model, summed],
        "stragglers": [stragglers, ce.Stragglers(summed)],
        "policies": [ce.Immediately(), ce.After(1.5), ce.Speculative(0.5, 2)],
        "a linear code": code,
        "records": records,
        "job times": [
            ce.job_time(model, 4, 3, chunks=2),
            ce.job_time(model, 5, 2, "repetition", ce.After(2)),
            ce.job_time(summed, 4, 2, code),
            ce.job_time(ce.ServiceModel(kinds[2]), 4, 3),
        ],
        "a queue and a k": [ce.backup_queue(kinds[3], 4, 10, 0.01, 1), ce.best_k(model, 12)],
        "errors": [kind("what went wrong") for kind in errors],
        "per_process": ce.per_process(operator.itemgetter, 1),
        "a result": private("operations.resident.Result")(np.arange(3.0), records[0]),
        "a worker": private("runtime.master.WorkerInfo")(1, 4242, "192.0.2.1", "c0ffee", "up"),
        "every public name": [getattr(ce, name) for name in ce.__all__],
    }


def make():
    """The archive holds a dict that gives, for each name, the pickle and the JSON of what it showed."""
    made, samples = plans(), {}
    for name, value in (made | others()).items():
        # A plan works much out on first use, so two are pickled after use, and the others before. The interval is
        # always fixed first, because its random numbers and its fits vary with NumPy's and SciPy's versions.
        if name in made:
            getattr(value, "details" if name in ("a trace", "a sum") else "interval")
        samples[name] = pickle.dumps(value, protocol=4), json.dumps(shown(value))
    ARCHIVE.write_bytes(lzma.compress(pickle.dumps(samples, protocol=4)))


def load():
    samples = pickle.loads(lzma.decompress(ARCHIVE.read_bytes()))
    loaded = {name: pickle.loads(data) for name, (data, _) in samples.items()}
    # Each object is pickled once more, as it is when a program stores it again or sends it to a worker.
    print(json.dumps({name: shown(pickle.loads(pickle.dumps(value))) for name, value in loaded.items()}))


if __name__ == "__main__":
    make() if sys.argv[1:] == ["make"] else load()
