"""Which calls a checkpoint takes to be the same. A digest's first half is the key, and its second the code."""

import importlib
import itertools
import os
import sys

import numpy as np
import pytest
from support import python, script

from coded_exec.checkpoints.digests import Digester, NotStorable

PROGRAM = """
import dataclasses, enum, functools, math
SCALE, UNUSED = 2, 3
activation = math.sin

class Unit(enum.Enum):
    METRE = 1
    FOOT = 2

@dataclasses.dataclass
class Point:
    x: float
    origin = 0
    def norm(self):
        return abs(self.x - self.origin)

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1

@logged
def helper(x, offset=5):
    return SCALE * x + offset

def elsewhere():
    return UNUSED

def f(x):
    "Documented."
    if x in {"a", "b", "c"}:
        return [factorial(i) for i in range(4)]
    return activation(helper(Point(x).norm())) + Unit.METRE.value
"""


def digest(value):
    return Digester().digest(value)


def verdict(one, other):
    return "same" if one == other else "stale" if one[:16] == other[:16] else "another call"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("import dataclasses", "\n\n# a comment\nimport dataclasses", "same"),
        ("    if x in", "\n    # why\n    if x in", "same"),
        ("Documented.", "Documented better.", "same"),
        ("return UNUSED", "return UNUSED + 1", "same"),
        ("2, 3", "2, 4", "same"),
        ("range(4)", "range(5)", "stale"),
        ("SCALE * x", "SCALE / x", "stale"),
        ("if n else 1", "if n else 2", "stale"),
        ("abs(self.x -", "abs(self.x +", "stale"),
        ("return function(*args)", "return -function(*args)", "stale"),
        ("+ Unit.METRE.value", "+ Unit.METRE.value + math.pi + factorial(2)", "stale"),
        ("2, 3", "7, 3", "another call"),
        ("math.sin", "math.cos", "another call"),
        ("offset=5", "offset=6", "another call"),
        ("origin = 0", "origin = 1", "another call"),
        ("METRE = 1", "METRE = 3", "another call"),
    ],
)
def test_an_edit(old, new, expected):
    assert old in PROGRAM
    assert verdict(digest(script(PROGRAM)["f"]), digest(script(PROGRAM.replace(old, new))["f"])) == expected


def test_a_lambda_has_only_its_code_and_closures_their_values():
    names = script("def adder(n):\n  return lambda x: x + n\none = lambda x: x + 1\n\nsame = lambda x: x + 1")
    assert verdict(digest(names["one"]), digest(names["same"])) == "same"
    assert verdict(digest(names["one"]), digest(script("one = lambda x: x + 2")["one"])) == "another call"
    assert [verdict(digest(names["adder"](1)), digest(names["adder"](n))) for n in (1, 2)] == [
        "same",
        "another call",
    ]


@pytest.mark.parametrize(
    "body", ["return helpers_for_digests.used(x)", "import helpers_for_digests as h; h.used(x)"]
)
def test_helpers_in_a_module_of_the_users(tmp_path, monkeypatch, body):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    versions = itertools.count(1)

    def with_module(text):
        (file := tmp_path / "helpers_for_digests.py").write_text(
            "import threading\nLOCK = threading.Lock()\n" + text
        )
        os.utime(file, (0, next(versions)))
        importlib.invalidate_caches()
        try:
            return digest(script(f"import helpers_for_digests\ndef f(x):\n  {body}")["f"])
        finally:
            del sys.modules["helpers_for_digests"]

    first = with_module("def used(x):\n  with LOCK: return x + 1")
    assert verdict(first, with_module("\n\ndef used(x):\n  with LOCK: return x + 1")) == "same"
    assert verdict(first, with_module("def used(x):\n  with LOCK: return x + 2")) == "stale"


VALUES = """
import collections, dataclasses, datetime, decimal, enum, fractions, functools, pathlib, re, sys
import numpy as np, pandas as pd, scipy.sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from coded_exec.checkpoints.digests import Digester

Colour = enum.Enum("Colour", "RED GREEN BLUE")
@dataclasses.dataclass(frozen=True)
class Point:
    x: object
first = sys.argv[1] == "1"
row, ring, words = [1, [2]], [], "the quick brown fox jumps over a lazy dog".split()
ring.append(ring)
frame = pd.DataFrame({"a": [1.0, 2.0], "t": ["x", None], "b": [3.0, 4.0]})
grown = pd.DataFrame({"a": [1.0, 2.0]}).assign(t=["x", None]).assign(b=[3.0, 4.0])
values = [
    None, 0, 0.0, -0.0, False, "0", b"0", (0,), [0], {0}, frozenset({0}), {0: 0}, bytearray(b"0"), 0j, np.int64(0),
    np.zeros(()), np.zeros(1), np.zeros((1, 1)), np.zeros(1, int), np.zeros(0), np.zeros((0, 1)), np.zeros(1, "M8[s]"),
    np.zeros(1, "M8[D]"), np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2).T, np.arange(12)[::2],
    np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0]), np.array([set(words), None]),
    [[1], 2], [1, [2]], ["ab", "c"], ["a", "bc"], {"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2),
    set(words), set(words[1:]), {frozenset(words), Point(1), Point("x")}, set(Colour), Colour.RED, Colour.BLUE,
    [row, row if first else [1, [2]]], ring, Point(2), Point(2.0), frame if first else grown, frame.iloc[::-1],
    frame.rename(columns={"a": "c"}), frame.astype({"t": "category"}), frame["a"], scipy.sparse.eye_array(3).tocsr(),
    SVC(C=1), SVC(C=2), make_pipeline(StandardScaler(), SVC()), StandardScaler().fit(frame[["a"]]),
    StandardScaler().fit(frame[["b"]]), np.random.default_rng(1), np.random.default_rng(2), np.sin, np.cos, abs,
    functools.partial(max, 1), functools.partial(max, 2), datetime.date(2020, 1, 1), decimal.Decimal("1.0"),
    decimal.Decimal("1.00"), fractions.Fraction(1, 3), pathlib.Path("a"), re.compile("a"), range(3), slice(3), ...,
]
for value in values:
    print(Digester().digest(value).hex())
"""


def test_equal_values_match_in_another_process_and_different_ones_never_do():
    runs = [python("-c", VALUES, seed, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert not runs[0].stderr
    first, second = (run.stdout.split() for run in runs)
    assert first == second
    assert len({each[:32] for each in first}) == len(first) > 70


def test_a_memory_map_counts_by_its_content_unless_it_is_writable(tmp_path):
    def mapped(values):
        np.save(tmp_path / "x.npy", np.array(values))
        return np.load(tmp_path / "x.npy", mmap_mode="r")

    first = digest(whole := mapped([1, 2, 1]))
    assert digest(whole[:2]) != digest(whole[1:])
    assert digest(mapped([1, 2, 4])) != first == digest(mapped([1, 2, 1]))
    with pytest.raises(NotStorable, match="writable"):
        digest([np.load(tmp_path / "x.npy", mmap_mode="r+")[1:]])
