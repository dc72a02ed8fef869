"""Plants one small bug at a time in the state machines, and counts how many the tests without Ray find.

    python benchmarks/mutants.py [--count 200] [--seed 0] [--quick SECONDS] [FILE ...]

It fails unless the tests kill 90% of the sample, and every mutant in `KNOWN`. No file is changed: each mutant is
planted in a forked process. A survivor is printed with its line, and is either a gap in the tests or a change that
makes no difference.
"""

import argparse
import ast
import copy
import importlib
import math
import os
import random
import signal
import sys
import time
import traceback
import types
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "src" / "coded_exec"
TARGET = 0.9  # of the sample
KILLED = 3  # a child's exit status when a test has failed

# Each group of state machines, and the tests that cover it without Ray.
SUITES = {
    "tests/scheduling": [
        f"scheduling/{name}.py"
        for name in (
            "adaptive",
            "broadcast",
            "chain",
            "chain_plan",
            "chained_sum",
            "dispatcher",
            "fixed",
            "forecast",
            "hangs",
            "hops",
            "job",
            "membership",
            "network_history",
            "placement",
            "supervisor",
            "timers",
            "windows",
        )
    ],
    "tests/executor/machines": [f"executor/{name}.py" for name in ("history", "pool", "scheduler")],
}
TESTS = {file: tests for tests, files in SUITES.items() for file in files}

# Bugs that the tests once missed, as (file, the right text, the wrong text).
KNOWN = [
    ("scheduling/windows.py", "in window:\n            self.stopped_calls.pop(task, None)", "in window:"),
    ("scheduling/job.py", "return place == task.end", "return place > task.next"),
    ("scheduling/supervisor.py", "member.incarnations_left > 1", "member.incarnations_left > 0"),
    ("scheduling/adaptive.py", "self._idle.pop(worker, None)", "pass"),
    ("executor/scheduler.py", "crashes <= batch.workload.retries", "crashes < batch.workload.retries"),
]

SWAPS = {
    ast.Lt: ast.GtE,
    ast.LtE: ast.Gt,
    ast.Gt: ast.LtE,
    ast.GtE: ast.Lt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.And: ast.Or,
    ast.Or: ast.And,
}
BOUNDARIES = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any"}


class Mutant(NamedTuple):
    file: str
    source: str
    description: str


def changed(node, **fields):
    other = copy.copy(node)
    vars(other).update(fields)
    return other


def variants(node):
    """The wrong nodes that could stand in this one's place."""
    match node:
        case ast.Compare(ops=[first, *rest]):
            for table in SWAPS, BOUNDARIES:
                if type(first) in table:
                    yield changed(node, ops=[table[type(first)](), *rest])
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in SWAPS:
            yield changed(node, op=SWAPS[type(op)]())
        case ast.BoolOp(op=op, values=values):
            yield changed(node, op=SWAPS[type(op)]())
            for left_out in values:
                kept = [value for value in values if value is not left_out]
                yield changed(node, values=kept) if kept[1:] else kept[0]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield operand
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield ast.Constant(value + 1)
        case ast.Name(id=name) if name in OPPOSITES:
            yield changed(node, id=OPPOSITES[name])
        case (
            ast.Expr(value=ast.Call())
            | ast.Delete()
            | ast.Assign(targets=[ast.Attribute() | ast.Subscript()])
        ):
            yield ast.Pass()


def inside_functions(node, inside=False):
    """The nodes that run when a function does. Annotations and assertions change no behaviour, so are left out."""
    if inside:
        yield node
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns", "decorator_list") and not isinstance(node, ast.Assert):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from inside_functions(child, inside or isinstance(node, ast.FunctionDef))


def mutants_of(file):
    source = (SOURCE / file).read_bytes()  # a node's columns count bytes
    starts = [0]
    for line in source.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    for node in inside_functions(ast.parse(source)):
        for variant in variants(node):
            first, end = (
                starts[node.lineno - 1] + node.col_offset,
                starts[node.end_lineno - 1] + node.end_col_offset,
            )
            wrong = text = ast.unparse(variant)
            if isinstance(node, ast.expr):
                text = f"({wrong})"
            elif isinstance(variant, ast.Pass):  # it stays as dead code, so that its closure keeps its shape
                text = f"if False: {ast.unparse(node)}"
            description = (
                f"{file}:{node.lineno}:{node.col_offset + 1}: {ast.unparse(node)[:90]}  →  {wrong[:90]}"
            )
            yield Mutant(file, source[:first].decode() + text + source[end:].decode(), description)


def known_mutants():
    for file, right, wrong in KNOWN:
        source = (SOURCE / file).read_text("utf-8")
        if source.count(right) != 1:
            sys.exit(f"{file} no longer has exactly one {right!r}. Bring KNOWN up to date.")
        yield Mutant(file, source.replace(right, wrong), f"{file}: {right!r}  →  {wrong!r}")


def functions(namespace, path):
    """The functions and methods in a module's or a class's namespace that the file at `path` defines."""
    for value in namespace.values():
        value = (
            getattr(value, "fget", None) or getattr(value, "func", None) or getattr(value, "__func__", value)
        )
        if isinstance(value, type) and value.__module__ == namespace.get("__name__"):
            yield from functions(vars(value), path)
        elif isinstance(value, types.FunctionType) and value.__code__.co_filename == path:
            yield value


def plant(mutant):
    """Gives the imported functions the mutant's code, so that the tests need not be imported again."""
    module = importlib.import_module("coded_exec." + mutant.file.removesuffix(".py").replace("/", "."))
    path = module.__file__
    mutated = {"__name__": module.__name__, "__package__": module.__package__}
    exec(compile(mutant.source, path, "exec"), mutated)
    wrong = {function.__qualname__: function for function in functions(mutated, path)}
    for function in functions(vars(module), path):
        for name in "__code__", "__defaults__", "__kwdefaults__":
            setattr(function, name, getattr(wrong[function.__qualname__], name))


class Campaign:
    """A pytest plugin that runs the collected tests once as they are, and then against each mutant."""

    def __init__(self, options):
        self.options = options
        self.seconds = {}  # each test's CPU time with no mutant
        self.in_child = self.met_target = False

    def pytest_runtestloop(self, session):
        for test in session.items:
            began = time.process_time()
            test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
            self.seconds[test] = time.process_time() - began
        if session.testsfailed or not session.items:
            return True
        print()
        files = self.options.files
        for suite in {TESTS[file] for file in files}:  # or a fault of this script's would count as a kill
            copies = [
                Mutant(file, (SOURCE / file).read_text("utf-8"), "") for file in files if TESTS[file] == suite
            ]
            if os.waitpid(self.start(copies), 0)[1]:
                pytest.exit(f"{suite} fails with unchanged copies of its files planted.")
        known = [mutant for mutant in known_mutants() if mutant.file in files]
        every = [mutant for file in files for mutant in mutants_of(file)]
        chosen = random.Random(self.options.seed).sample(
            range(len(every)), min(self.options.count, len(every))
        )
        found, killed = self.kills(known), self.kills(every[index] for index in sorted(chosen))
        print(
            f"Killed {killed} of {len(chosen)} sampled from {len(every)}, and {found} of {len(known)} known."
        )
        self.met_target = found == len(known) and killed >= TARGET * len(chosen)
        return True

    def pytest_runtest_makereport(self, call):
        if self.in_child and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            os._exit(KILLED)

    def kills(self, mutants):
        """Tries as many at a time as there are cores."""
        waiting, running, killed = list(mutants), {}, 0
        while waiting or running:
            while waiting and len(running) < os.cpu_count():
                mutant = waiting.pop(0)
                running[self.start([mutant])] = mutant
            child, status = os.wait()
            mutant, status = running.pop(child), os.waitstatus_to_exitcode(status)
            if status in (KILLED, -signal.SIGPROF):
                killed += 1
            elif status == 0:
                print("survived:", mutant.description, flush=True)
            else:
                pytest.exit(f"This could not be tried: {mutant.description}")
        return killed

    def start(self, mutants):
        """Gives the pid of a child that runs their suite: the tests named after the first, and then the quickest."""
        suite, own = ROOT / TESTS[mutants[0].file], f"test_{Path(mutants[0].file).name}"
        tests = [
            t for t, s in self.seconds.items() if t.path.is_relative_to(suite) and s <= self.options.quick
        ]
        tests.sort(key=lambda test: self.seconds[test] * (1 if test.path.name == own else 10))
        if child := os.fork():
            return child
        try:
            self.in_child = True
            for mutant in mutants:
                plant(mutant)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            for test in tests:
                # A hang is a kill. The limit is on CPU time, so a busy machine cannot fake one.
                signal.setitimer(signal.ITIMER_PROF, 1 + 5 * self.seconds[test])
                test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", default=list(TESTS), help="such as scheduling/job.py")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--quick", type=float, default=math.inf, help="use only tests of at most these seconds"
    )
    options = parser.parse_args()
    sys.path.insert(0, str(SOURCE.parent))
    suites = sorted({str(ROOT / TESTS[file]) for file in options.files})
    campaign = Campaign(options)
    pytest.main(["-qq", "-s", "--timeout=0", "-p", "no:cacheprovider", *suites], [campaign])
    sys.exit(not campaign.met_target)


if __name__ == "__main__":
    main()
