"""A serialized function, opened in a plain actor that lives through every test, against the same call made here."""

import dataclasses
import errno
import functools
import importlib
import json
import os
import random
import subprocess
import sys
import threading
import types
import warnings
import xml.dom.minidom

import numpy as np
import pytest
import ray
from support import script

import coded_exec as ce
from coded_exec.shipping import pickling
from coded_exec.shipping.exceptions import pack_exception, unpack_exception
from coded_exec.shipping.loaded import LoadedFunction
from coded_exec.shipping.packing import serialize_function


@pytest.fixture(scope="module")
def there(ray_session):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"ASKED_FOR": "the actor's"}})
    class Opener:
        def run(self, serialized):
            try:
                return pickling.Pickler(reply=True).dumps(LoadedFunction(serialized).get()()), None
            except BaseException as error:
                return None, pack_exception(error)

    def run(function):
        value, error = ray.get(actor.run.remote(ray.put(serialize_function(function))))
        if error:
            raise unpack_exception(error)
        return pickling.loads(value)

    actor = Opener.remote()
    yield run
    ray.kill(actor)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module, with a later time at each edit, as Python's own cache of bytecode needs."""
    monkeypatch.syspath_prepend(tmp_path)
    edits = {}

    def write(name, text):
        file = tmp_path / f"{name}.py"
        edits[name] = edits.get(name, 0) + 1
        file.write_text(text + "\n" + "#" * edits[name])
        importlib.invalidate_caches()

    yield write
    for name in edits:
        sys.modules.pop(name, None)


def test_the_digest_changes_with_each_thing_that_is_followed_and_with_nothing_else(
    ray_session, write, tmp_path, monkeypatch
):
    write("fees", "rate = 1")
    fees, small, large = importlib.import_module("fees"), [1], np.zeros(100_000)

    def function():
        return small, large

    changes = [
        lambda: small.append(2),
        lambda: large.put(54_321, 1),
        lambda: monkeypatch.setenv("ANYTHING", "1"),
        lambda: monkeypatch.chdir(tmp_path),
        lambda: monkeypatch.syspath_prepend(tmp_path / "more"),
        lambda: importlib.reload(fees),
        lambda: importlib.reload(fees),
    ]
    versions = [serialize_function(function)]
    for change in changes:
        assert serialize_function(function).digest == versions[-1].digest
        change()
        versions.append(serialize_function(function))
    assert len({serialized.digest for serialized in versions}) == len(versions)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert serialize_function(function).digest == versions[-1].digest
    assert versions[-1].content.buffers == versions[2].content.buffers != versions[1].content.buffers


def test_a_function_of_constants_is_sent_as_it_is_now(there):
    names = script("rate = 1\ndef helper(by=1): return by * rate\ndef price(): return helper()")
    for change in (
        "",
        "rate = 2",
        "helper.__defaults__ = (5,)",
        "def helper(): return rate[0]\nrate = [7]",
        "rate[0] = 8",
    ):
        exec(change, names)
        assert there(names["price"]) == names["price"]()


def test_a_new_lambda_with_the_same_constants_is_not_pickled_again(there):
    make = script("rate = 1\ndef make(by, plus=0): return lambda plus=plus: by * rate + plus")["make"]
    bare = script("rate = 1\ndef make(by): return lambda: by * rate")["make"]
    assert serialize_function(bare(2)) is serialize_function(bare(2))
    elsewhere = types.FunctionType(bare.__code__, {"rate": 5, "__name__": "__main__"})
    functions = bare(2), bare(3), elsewhere(3), bare(3), make(3), make(3, 1)
    assert [there(function) for function in functions] == [2, 3, 15, 3, 3, 4]


def test_the_folder_the_environment_and_home_follow(there, write, tmp_path, monkeypatch):
    def look():
        return os.getcwd(), os.environ.get("STUDY"), os.path.expanduser("~"), sys.path[0]

    assert there(look) == look()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STUDY", "north")
    monkeypatch.setenv("HOME", str(tmp_path))
    write("homely", "import os\nhome = os.path.expanduser('~')")
    assert there(look) == look()
    assert there(lambda: importlib.import_module("homely").home) == str(tmp_path)
    monkeypatch.delenv("STUDY")
    assert there(look) == look()


def test_a_folder_that_is_removed_or_made_again(there, tmp_path, monkeypatch):
    folder = tmp_path / "work"
    for name in "first", "second":
        (folder / name).mkdir(parents=True)
        monkeypatch.chdir(folder)
        assert there(os.listdir) == [name]
        (folder / name).rmdir()
        folder.rmdir()
        assert there(os.listdir) == []


def test_threads_devices_and_rays_settings_stay_the_processs_own(there, monkeypatch):
    names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "RAY_anything", "ASKED_FOR"]
    before = there(lambda: [os.environ.get(name) for name in names])
    for name in names:
        monkeypatch.setenv(name, "77")
    assert there(lambda: [os.environ.get(name) for name in names]) == before
    assert before[-1] == "the actor's"


def test_a_reloaded_module_is_followed_and_one_that_is_only_edited_is_not(there, write):
    write("rates", "def rate():\n    return 2")
    write("bills", "import rates\ndef bill():\n    return 10 * rates.rate()")
    bills = importlib.import_module("bills")
    serialize_function(abs)
    write("rates", "def rate():\n    return 3")
    assert there(bills.bill) == bills.bill() == 20
    importlib.reload(bills.rates)
    assert there(bills.bill) == bills.bill() == 30


@pytest.mark.parametrize("cached", [True, False])
def test_a_module_that_was_edited_before_it_was_first_sent(there, write, monkeypatch, cached):
    monkeypatch.setattr(sys, "dont_write_bytecode", not cached)
    write("early", "def value():\n    return 1")
    early = importlib.import_module("early")
    threading.Event().wait(0.02)  # for the file system's clock to move
    write("early", "def value():\n    return 2")
    if cached:
        assert there(early.value) == 1
    else:
        with pytest.raises(ce.CodedExecError, match=r"early was edited.*reload"):
            there(early.value)


def test_a_module_that_only_the_function_imports_is_followed_too(there, write):
    for value in 1, 2:
        threading.Event().wait(0.02)
        write("inner", f"value = {value}")
        assert there(lambda: importlib.import_module("inner").value) == value


@pytest.mark.parametrize("array", [np.zeros(3), np.zeros((300, 300), order="F"), np.zeros(200_000)[::2]])
def test_captured_arrays_are_working_copies(there, array):
    def scribble():
        array[0] += 1
        return array.sum()

    assert there(scribble) == there(scribble) == array[0].size and not array.any()
    frozen = array.view()
    frozen.flags.writeable = False
    assert not there(lambda: frozen.flags.writeable)


def test_a_huge_array_is_shared_and_the_error_says_so(there):
    huge = np.zeros(100_000_001, np.uint8)
    with pytest.raises(ValueError, match="over 100 MB are shared"):
        there(lambda: huge.fill(1))


def test_what_the_main_script_defines(there):
    names = script(
        "import functools, enum, dataclasses\n"
        "@functools.cache\n"
        "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "Colour = enum.Enum('Colour', 'red')\n"
        "scale = 2\n"
        "@dataclasses.dataclass\n"
        "class Box:\n"
        "    size: int\n"
        "    made = []\n"
        "    def scaled(self): return scale * self.size\n"
        "    @functools.cached_property\n"
        "    def twice(self): return 2 * self.size\n"
        "def make():\n"
        "    Box.made.append(1)\n"
        "    return Box(Box(fib(80)).twice), Colour.red\n"
    )
    box, colour = there(names["make"])
    assert box == names["Box"](2 * 23416728348467685) and colour is names["Colour"].red
    names["scale"] = 0
    assert box.scaled() == 0 and box.made == []  # the reply did not replace the class's members


def test_closures_submodules_and_references(there):
    count, reference = 0, ray.put(5)

    def add(step=1, *, twice=True):
        nonlocal count
        count += step * (1 + twice)

    def function():
        add()
        return count, xml.dom.minidom.parseString("<a/>").firstChild.tagName, ray.get(reference)

    assert there(function) == function()


@pytest.mark.parametrize("generator", [np.random.default_rng(), np.random.RandomState(), random.Random()])
def test_a_captured_generator_gives_a_warning_at_the_users_line(ray_session, generator):
    with pytest.warns(UserWarning, match="random generator") as caught:
        serialize_function(lambda: generator.random())
    assert caught[0].filename == __file__


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_a_modules_own_generator_is_not_replayed(there, draw):
    with warnings.catch_warnings(action="error"):
        assert there(draw) != there(draw)


def test_what_cannot_be_pickled_is_refused_with_its_reason(ray_session):
    class Stubborn:
        def __reduce__(self):
            raise TypeError("it lives on the workers")

    with pytest.raises(TypeError, match=r"function cannot be pickled.*it lives on the workers"):
        serialize_function(functools.partial(print, Stubborn()))


def errors():
    class Rejected(Exception):
        def __init__(self, row, reason):
            super().__init__(f"row {row} is {reason}")
            self.row = row

    class Gone(FileNotFoundError):
        def __init__(self, name):
            super().__init__(errno.ENOENT, "gone", name)

    class Slotted(Exception):
        __slots__ = ("row",)

        def __init__(self):
            self.row = 4

    class Narrow(json.JSONDecodeError):
        def __init__(self):
            super().__init__("bad", "doc", 1)

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        row: int

    return [
        lambda: Rejected(4, "empty"),
        lambda: Gone("a.txt"),
        Slotted,
        Narrow,
        lambda: Frozen(row=4),
        lambda: subprocess.CalledProcessError(returncode=2, cmd="solver"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: ModuleNotFoundError("no x", name="x"),
        lambda: ExceptionGroup("two", [Rejected(1, "odd"), KeyError("k")]),
        lambda: SystemExit("why"),
        lambda: np.exceptions.AxisError(3, 2),
        lambda: ce.JobTimeout("late"),
    ]


@pytest.mark.parametrize("make", errors())
def test_exceptions_keep_their_class_text_and_attributes(there, make):
    def fail():
        raise make()

    expected = make()
    with pytest.raises(type(expected)) as caught:
        there(fail)
    got = caught.value
    assert (type(got), str(got), repr(got)) == (type(expected), str(expected), repr(expected))
    for name in "row", "errno", "filename", "pos", "returncode", "name", "code", "reason", "axis":
        assert getattr(got, name, None) == getattr(expected, name, None)
    assert "in fail" in got.__notes__[-1]


def test_an_attribute_that_cannot_travel_costs_only_itself(there):
    def fail():
        error = KeyError("k")
        error.lock, error.row = threading.Lock(), 4
        raise error

    with pytest.raises(KeyError, match="k") as caught:
        there(fail)
    assert caught.value.row == 4 and "lock" in caught.value.lock
