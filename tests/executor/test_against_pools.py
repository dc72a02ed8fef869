"""Generated main scripts, run on `ProcessPoolExecutor`, on loky and on us. Where those two agree, so must we."""

import itertools
import json
import random

from support import python, script

DEFINITIONS = """
from functools import partial, wraps
RATE, TABLE, SEEN = 0, {"k": 0}, 0

class Loan:
    bonus = 0
    def __init__(self): self.log = []
    def interest(self, x=0): return [RATE, TABLE["k"], Loan.bonus, x]
    def note(self, x):
        self.log.append(x)
        return len(self.log), RATE
    def count(self):
        global SEEN
        SEEN += 1
        return SEEN
    __call__ = note

def decorated(function):
    @wraps(function)
    def wrapper(x): return function.__name__, function(x)
    return wrapper

def scaler(factor):
    return lambda: factor * RATE

triple = scaler(3)
def read(x): return RATE, TABLE["k"]
def through_closure(x): return triple()
def through_class(x): return Loan().interest()
def ask(loan): return loan.interest()
def counting(loan): return loan.count()
def set_then_ask(loan, rate):
    global RATE
    RATE = rate
    return loan.interest()
def fill_then_ask(loan, value):
    TABLE["k"] = Loan.bonus = value
    return loan.interest()
def extend(steps, x):
    steps.append(x)
    return len(steps), RATE
def which(function): return function is read, function is first, function(0)
@decorated
def first(x): return RATE
@decorated
def second(x): return TABLE["k"]
def both(x): return first(x), second(x)
"""
# Each is a function and its arguments. {new} occurs nowhere else, so that the pools cannot agree by luck.
READING = [
    *[(name, ["0"]) for name in ("read", "through_closure", "through_class", "both", "Loan().interest")],
    *[(function, ["1"]) for function in ("partial(extend, [])", "Loan()", "Loan().note")],
    ("ask", ["Loan()"]),
    ("partial(Loan.interest, Loan())", ["2"]),
    ("extend", ["[]", "1"]),
    *[("which", [name]) for name in ("read", "first", "second")],
]
VARIABLES = "RATE", "TABLE['k']", "Loan.bonus"
WRITING = [
    ("set_then_ask", ["Loan()", "{new}"]),
    ("fill_then_ask", ["Loan()", "{new}"]),
    ("counting", ["Loan()"]),
]

REFERENCE = """
import json, multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from joblib.externals import loky

def _main(_programs, _loky):
    _found = []
    for _text in _programs:
        _found.append([])
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as _forking:
            for _pool in _forking, _loky:
                globals().update(pool=_pool, results=[])
                exec(_text, globals())
                _found[-1].append(results)
    return _found

print(json.dumps(_main(json.load(sys.stdin), loky.get_reusable_executor(1))))
"""


def program(seed):
    """Odd seeds also have tasks that write to globals."""
    rng, new, lines = random.Random(seed), itertools.count(100), [DEFINITIONS]
    calls = rng.sample(READING, 3) + rng.sample(WRITING, 2 * (seed % 2))
    for _ in range(14):
        if rng.random() < 0.35:
            lines.append(f"{rng.choice(VARIABLES)} = {rng.randrange(2)}")
            continue
        function, arguments = rng.choice(calls)
        if rng.random() < 0.5:
            given = ", ".join(each.format(new=next(new)) for each in arguments)
            lines.append(f"results.append(pool.submit({function}, {given}).result())")
        else:
            columns = (", ".join(each.format(new=next(new)) for _ in range(4)) for each in arguments)
            given = ", ".join(f"[{column}]" for column in columns)
            lines.append(
                f"results.append(list(pool.map({function}, {given}, chunksize={rng.choice([1, 2, 4])})))"
            )
    return "\n".join(lines)


def test_where_process_pools_agree_so_do_we(pool):
    programs = [program(seed) for seed in range(60)]
    done = python("-c", REFERENCE, input=json.dumps(programs))
    assert done.returncode == 0, done.stderr
    agreed, kept = 0, []
    for seed, (text, (forked, loky)) in enumerate(zip(programs, json.loads(done.stdout), strict=True)):
        kept.append(
            names := script(text, pool=pool, results=[])
        )  # so that no two scripts' globals share an id
        for call, results in enumerate(
            zip(json.loads(json.dumps(names["results"])), forked, loky, strict=True)
        ):
            # With no writes, loky gives the driver's values at each call, which we promise too.
            if results[1] == results[2] or not seed % 2:
                assert results[0] == results[2], f"call {call} of\n{text.removeprefix(DEFINITIONS)}"
            agreed += results[1] == results[2]
    assert agreed > 200
