"""What the workloads share: their options, and the race of coded against uncoded under the same draws."""

import argparse
import contextlib
import sys
import time

import numpy as np

import coded_exec as ce

LAWS = {"exp": ce.Exponential, "pareto": ce.Pareto, "bimodal": ce.BiModal, "weibull": ce.Weibull}
DELAYS = "exp:mean=5, pareto:minimum=1,alpha=2, bimodal:slow=10,probability=0.2, weibull:scale=1,shape=0.5"


def options(description, file, unit=0.005, coded=True):
    """The common options. `file` says what the script reads."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("file", nargs="?", help=file)
    add("--workers", type=count, default=12, help="the number of workers, n (default: %(default)s)")
    if coded:
        add("--k", type=count, help="how many workers' results finish a product (default: 3/4 of n)")
    add("--address", help="a running Ray: auto or host:port (default: start one on this machine)")
    add(
        "--delay",
        type=_law,
        default="bimodal:slow=20,probability=0.05",
        help=f"injected task times: {DELAYS} or none (default: %(default)s)",
    )
    add("--scaling", default="server", help="how they grow with a task: server (default), data or additive")
    add("--delta", type=float, default=0, help="the fixed part of a task's time (default: 0)")
    add("--unit", type=float, default=unit, help="seconds in one unit of that time (default: %(default)s)")
    add("--seed", type=int, default=0, help="seeds the injected times (default: 0)")
    add("--log", help="append each job's record to this file")
    return parser


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def _law(text):
    name, _, values = text.lower().replace(" ", "").partition(":")
    if name == "none":
        return None
    try:
        return LAWS[name](**{key: float(value) for key, value in (v.split("=") for v in values.split(","))})
    except (KeyError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"bad value {text!r} ({error}). Write {DELAYS} or none.") from None


def stragglers(args):
    if args.delay is None:
        return None
    return ce.Stragglers(ce.ServiceModel(args.delay, args.scaling, args.delta), args.unit, args.seed)


def start(args):
    return ce.Cluster(args.workers, address=args.address, log=args.log)


def race(args, matrix, solve, **encoding):
    """Times `solve(A)` coded and then uncoded, and returns both answers by name."""
    n, injected = args.workers, stragglers(args)
    k = args.k or max(1, 3 * n // 4)
    if k > n:
        raise ValueError(f"--k must be at most --workers, which is {n}")
    answers, times = {}, {}
    with start(args) as cluster:
        # Otherwise whichever went first would pay for everyone's imports and compilation.
        for tasks in (k, n):
            with cluster.encode(matrix[:n], tasks, name="warm-up", **encoding) as A:
                A @ np.ones(A.shape[1], int)
        cluster.stragglers = injected  # each matrix numbers its jobs from 0, so both get the same luck
        for name, tasks in {f"coded ({n},{k})": k, f"uncoded ({n},{n})": n}.items():
            with timed(times, name), cluster.encode(matrix, tasks, name="workload", **encoding) as A:
                answers[name] = solve(A)
    compare(*times.values())
    return answers


@contextlib.contextmanager
def timed(times, name):
    began = time.perf_counter()
    yield
    times[name] = time.perf_counter() - began
    print(f"{name:16} {times[name]:7.2f} s to solution", flush=True)


def compare(ours, plain):
    print(f"{'speed-up':16} {plain / ours:7.2f}")


def check(answers, error_of, limit, oracle):
    """Exits with an error unless `error_of` each answer is within the limit."""
    errors = {name: error_of(answer) for name, answer in answers.items()}
    found = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
    if not all(error <= limit for error in errors.values()):  # NaN fails too
        sys.exit(f"error: wrong answer. Against {oracle}, the error may be {limit:g}, but is: {found}")
    print(f"Agrees with {oracle}. Error: {found}")
    return next(iter(answers.values()))


@contextlib.contextmanager
def plain_errors():
    """Turns bad input and failed jobs into a message with no traceback."""
    try:
        yield
    except (ce.CodedExecError, ValueError, TypeError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")
