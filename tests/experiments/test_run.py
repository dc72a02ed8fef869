"""run.py as a user runs it, on a small figures.toml."""

import csv
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import ray
from PIL import Image
from support import ROOT, python

import coded_exec as ce

RUN = ROOT / "experiments" / "run.py"
EFFORT = """
median_ms = 25
median_ms_per_worker = 1
seconds_per_point = 10
fewest_jobs = 2
most_jobs = 20
stream_jobs = 8
real_jobs = 10
simulated_jobs = 50
simulated_tasks = 1000
"""
FIGURES = f"""
[full]{EFFORT}
[quick]{EFFORT}
[queue]
work = 100
arrival_rate = 0.008
m = [1, 10]
simulated_m = [1]
measured_m = 1
measured_shapes = [["weibull", 2]]

[[figure]]
name = "curve"
kind = "tradeoff"
title = "a curve"
n = 2
fixed = {{ law = "exponential", scaling = "data", mean = 1 }}
curves = [{{ delta = 5 }}]
best = [1]

[[figure]]
name = "stream"
kind = "backups"
title = "a queue"
metric = "W"
law = "weibull"
shapes = [2]
strategies = [1]

[[figure]]
name = "real"
kind = "contention"
title = "no injection"
n = 2
ks = [1, 2]
rows = 200
columns = 20
busy_processes = 1
pause_ms = 20
gap_ms = 5
"""


def arguments(folder):
    return [RUN, "--out", folder, "--figures", folder / "figures.toml"]


def measured(path):
    with path.open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["source"] == "measured"]


@pytest.fixture(scope="module")
def resumed(ray_session, tmp_path_factory):
    """A run that was interrupted within its first point, and then resumed."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "figures.toml").write_text(FIGURES)
    log, deadline = folder / "logs" / "jobs.jsonl", time.monotonic() + 200
    command = [*arguments(folder), "--quick", "--address", ray.get_runtime_context().gcs_address]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background shell ignores Ctrl-C
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, preexec_fn=heed) as first:
        while not log.exists() or log.read_bytes().count(b'"name":"curve"') < 3:
            assert first.poll() is None and time.monotonic() < deadline
            time.sleep(0.005)
        first.send_signal(signal.SIGINT)
        assert b"Interrupted" in first.communicate(timeout=60)[1]
    with log.open("ab") as file:
        file.write(b'{"version":1,"kind":"prod')
    second = python(*command)
    assert second.returncode == 0, second.stderr
    with pytest.warns(UserWarning, match="torn"):
        return folder, second.stdout, [record for record in ce.read_log(log) if record.outcome == "done"]


def test_resuming_neither_repeats_nor_loses_a_draw(resumed):
    folder, _, records = resumed
    model = ce.ServiceModel(ce.Exponential(1), "data", 5)
    assert len({record.run for record in records if record.name == "curve"}) == 2
    for row in measured(folder / "curve.csv"):
        k, unit = int(row["x"]), float(row["unit_seconds"])
        jobs = [record for record in records if (record.name, record.k) == ("curve", k)]
        twins = ce.simulate(ce.Stragglers(model, unit, jobs[0].seed), 2, k, 20)
        assert [job.drawn for job in jobs] == [job.drawn for job in twins]
        assert float(row["y"]) == pytest.approx(np.mean([job.elapsed for job in jobs]) / unit)


def test_every_kind_is_measured_and_plotted(resumed):
    folder, _, records = resumed
    for name, points in {"curve": 2, "stream": 1, "real": 18}.items():
        assert len(measured(folder / f"{name}.csv")) == points
        with Image.open(folder / f"{name}.png") as image:
            assert image.width > 600
    assert [record.stragglers for record in records if record.name.startswith("real")] == [None] * 90


def test_the_stream_is_submitted_over_time_and_its_waits_count(resumed):
    folder, _, records = resumed
    (row,), jobs = measured(folder / "stream.csv"), [r for r in records if r.name.startswith("queue")]
    assert jobs[-1].arrived - jobs[0].arrived > jobs[0].limit
    response = np.mean([job.waited + job.elapsed for job in jobs])
    assert float(row["y"]) == pytest.approx(100 * response / float(row["unit_seconds"]))


def test_a_quick_run_judges_theory_but_no_sample(resumed):
    lines = resumed[1].splitlines()
    assert any("DOES NOT HOLD" in line and "in theory the best k is 1" in line for line in lines)
    sampled = [
        line
        for line in lines
        if any(word in line for word in ("median overhead", "measured best", "splitting"))
    ]
    assert len(sampled) == 9 and all("not judged" in line for line in sampled)


def test_redrawing_needs_the_logs_alone_and_notices_a_changed_parameter(resumed, tmp_path):
    shutil.copytree(resumed[0] / "logs", tmp_path / "logs")
    (tmp_path / "figures.toml").write_text(FIGURES.replace("delta = 5", "delta = 6"))
    (tmp_path / "ray.py").write_text("raise ImportError('a redraw needs no Ray')")
    run = python(*arguments(tmp_path), "--redraw", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert "40 logged jobs ran with other parameters" in run.stdout, run.stderr
    assert not measured(tmp_path / "curve.csv")
    for name in "stream.csv", "real.csv":
        assert (tmp_path / name).read_bytes() == (resumed[0] / name).read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--quick", "--seed", "1"], "holds a run with seed=0"), (["--only", "cruve"], "Choose from curve,")],
)
def test_refusals(resumed, options, message):
    run = python(*arguments(resumed[0]), *options)
    assert run.returncode == 1 and message in run.stderr and "Traceback" not in run.stderr
