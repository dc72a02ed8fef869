"""Objects that release 0.1.0 pickled still load, and show and do what they did. samples/pickles.py made them."""

import importlib
import json
import lzma
import pickle
import pkgutil
import re

import pytest
from support import ROOT, python

from coded_exec.aliases import ALIASES

FOLDER = ROOT / "tests" / "samples"
# For each name: the pickle, and the JSON of what the object showed in the release.
SAMPLES = pickle.loads(lzma.decompress((FOLDER / "pickles-0.1.0.xz").read_bytes()))


def approximately(value, within=1e-7):
    """The last digits of a figure depend on the processor and on the versions of NumPy and SciPy.

    A plan predicts the adaptive strategy when it is asked, by simulating today's scheduler. So those figures may move.
    """
    if isinstance(value, dict):
        within = 0.1 if value.get("strategy") == "adaptive" else within
        return {key: approximately(each, within) for key, each in value.items()}
    if isinstance(value, list):
        return [approximately(each, within) for each in value]
    return pytest.approx(value, rel=within) if isinstance(value, float) else value


def without_adaptive_figures(text):
    """Those in a plan's text. `approximately` checks the same figures in its dict."""
    return re.sub(r"(?<=adaptive, [it])[^\"]*?(?=\\n)", "", text)


@pytest.fixture(scope="module")
def now():
    """What each object shows in a fresh process, where unpickling is the first thing to import the package."""
    done = python(FOLDER / "pickles.py")
    assert done.returncode == 0, done.stderr
    return json.loads(without_adaptive_figures(done.stdout))


@pytest.mark.parametrize("name", SAMPLES)
def test_it_shows_and_does_what_it_did(now, name):
    assert now[name] == approximately(json.loads(without_adaptive_figures(SAMPLES[name][1])))


@pytest.mark.parametrize("name", ["hedged", "unequal workers", "a log that is trusted"])
def test_a_plan_can_still_work_out_its_interval(name):
    plan = pickle.loads(SAMPLES[name][0])
    then = vars(plan).pop("interval")
    assert plan.interval == pytest.approx(then, rel=0.1)


def test_every_alias_is_reached_and_leads_to_its_class():
    for old, row in ALIASES.items():
        current, *fields = row.split()
        found, wanted = (pkgutil.resolve_name(f"coded_exec.{name}") for name in (old, current))
        assert (found.__base__ if fields else found) is wanted, old


@pytest.mark.parametrize("name", ["coded_exec.work", "coded_exec.worker.actor", "worker"])
def test_no_other_module_is_made_up(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)


def test_a_worker_does_not_import_the_aliases():
    done = python(
        "-c", "import sys, coded_exec.products.shard_kernel; print('coded_exec.aliases' in sys.modules)"
    )
    assert done.stdout == "False\n", done.stderr
