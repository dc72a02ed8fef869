"""Plants one small bug at a time in the state machines, and counts how many the tests without Ray find.

    python benchmarks/mutants.py [--count 200] [--seed 0] [FILE ...]

It fails unless the tests kill 90% of the sample, and every mutant in `KNOWN`. No file is changed: each mutant is
compiled in a forked process. A survivor is printed with its line, and is either a gap in the tests or a change that
makes no difference.
"""

import argparse
import ast
import copy
import importlib.machinery
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

import hypothesis  # noqa: F401 (imported once here, so that no mutant pays for it)
import numpy  # noqa: F401
import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "src" / "coded_exec"
TARGET = 0.9

# Each group of state machines, and the tests that cover it without Ray.
SUITES = {
    "tests/scheduling": [
        f"scheduling/{name}.py"
        for name in ("adaptive", "broadcast", "dispatcher", "fixed", "job", "supervisor", "timers")
    ],
    "tests/executor/machines": [f"executor/{name}.py" for name in ("history", "pool", "scheduler")],
}
TESTS = {file: tests for tests, files in SUITES.items() for file in files}

# Bugs that the tests once missed, as (file, the right text, the wrong text).
KNOWN = []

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
            wrong = ast.unparse(variant)
            text = f"({wrong})" if isinstance(node, ast.expr) else wrong
            description = f"{file}:{node.lineno}: {ast.unparse(node)[:90]}  →  {wrong[:90]}"
            yield Mutant(file, source[:first].decode() + text + source[end:].decode(), description)


def known_mutants():
    for file, right, wrong in KNOWN:
        source = (SOURCE / file).read_text("utf-8")
        if source.count(right) != 1:
            sys.exit(f"{file} no longer has exactly one {right!r}. Bring KNOWN up to date.")
        yield Mutant(file, source.replace(right, wrong), f"{file}: {right!r}  →  {wrong!r}")


def tests_pass(tests, mutant=None, seconds=0):
    """Runs the tests in a child, which imports the mutant in place of its file. A hang counts as a failure."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        signal.alarm(seconds)
        os.dup2(silence := os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(silence, 2)
        loader = importlib.machinery.SourceFileLoader
        usual = loader.get_code

        def get_code(self, name):
            if mutant and self.path == str(SOURCE / mutant.file):
                return compile(mutant.source, self.path, "exec")
            return usual(self, name)

        loader.get_code = get_code
        options = ["-x", "--tb=no", "--timeout=0", "-p", "no:cacheprovider"]
        os._exit(int(pytest.main([*options, str(ROOT / tests)])))
    finally:
        os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", default=list(TESTS), help="such as scheduling/job.py")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.path.insert(0, str(SOURCE.parent))

    limits = {}
    for tests in {TESTS[file] for file in options.files}:
        began = time.monotonic()
        if not tests_pass(tests):
            sys.exit(f"{tests} fails with no mutant. Mend that first.")
        limits[tests] = int(3 * (time.monotonic() - began)) + 10

    def survivors(mutants):
        found = 0
        for mutant in mutants:
            if tests_pass(tests := TESTS[mutant.file], mutant, limits[tests]):
                print("survived:", mutant.description, flush=True)
                found += 1
        return found

    known = [mutant for mutant in known_mutants() if mutant.file in options.files]
    every = [mutant for file in options.files for mutant in mutants_of(file)]
    sample = random.Random(options.seed).sample(every, min(options.count, len(every)))
    missed, killed = survivors(known), len(sample) - survivors(sample)
    print(
        f"Killed {killed} of {len(sample)} sampled from {len(every)}, and {len(known) - missed} of {len(known)} known."
    )
    sys.exit(bool(missed) or killed < TARGET * len(sample))


if __name__ == "__main__":
    main()
