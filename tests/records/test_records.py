import json
import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, python

import coded_exec as ce
from coded_exec.records import Recorder
from coded_exec.records.log import Log

MODEL = ce.ServiceModel(ce.Exponential(1))


def write(path, records):
    with closing(Log(path)) as log:
        for record in records:
            log.append(record)
    return path


def test_a_recorder_keeps_the_latest_records_that_fit_and_logs_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr("coded_exec.records.recorder.MAX_KEPT", 3)
    monkeypatch.setattr("coded_exec.records.recorder.MAX_KEPT_ATTEMPTS", 10)
    (record,), kept = ce.simulate(MODEL, 1, 1, 1), []
    with closing(Recorder(tmp_path / "log")) as recorder:
        for count in (counts := [1, 0, 2, 3, 5, 4, 11, 1, 9]):
            recorder.write(replace(record, attempts=record.attempts * count))
            kept.append([len(record.attempts) for record in recorder.records])
    assert kept[2:] == [[1, 0, 2], [0, 2, 3], [2, 3, 5], [5, 4], [11], [1], [1, 9]]
    assert [len(record.attempts) for record in ce.read_log(tmp_path / "log")] == counts


def test_records_come_back_as_they_were_written(tmp_path):
    records = ce.simulate(MODEL, 4, 2, 3, chunks=2, backup=ce.After(0.5))
    assert ce.read_log(write(tmp_path / "log", records)) == records


def test_every_field_of_the_version_1_sample_is_read():
    path = ROOT / "tests/samples/log-version-1.jsonl"
    records, lines = ce.read_log(path), [json.loads(line) for line in path.read_text().splitlines()]
    assert {record.kind for record in records} == {"product", "map", "probe"}
    assert {record.outcome for record in records} >= {"done", "timeout"}
    for record, line in zip(records, lines, strict=True):
        for field, value in line.items():
            read = getattr(record, field)
            if field == "attempts":
                read = [{name: getattr(attempt, name) for name in value[0]} for attempt in read]
            if isinstance(value, dict) and "same_as" in value:
                assert len(read["model"]["distribution"]["samples"]) == 150
            else:
                assert (list(read) if isinstance(read, tuple) else read) == value


def test_a_long_trace_is_stored_once(tmp_path):
    model = ce.ServiceModel(ce.Empirical(np.random.default_rng(0).random(5000)))
    records = ce.simulate(model, 2, 1, 20)
    path = write(tmp_path / "log", records)
    assert path.stat().st_size < 2 * len(path.read_bytes().splitlines()[0])
    assert ce.read_log(path) == records
    first, rest = path.read_text().split("\n", 1)
    for start in "", json.dumps(json.loads(first), sort_keys=True):
        path.write_text(f"{start}\n{rest}")
        with pytest.raises(ValueError, match="earlier line that is gone or was changed"):
            ce.read_log(path)


@pytest.mark.parametrize("kept", [1, 5, 300])
def test_a_torn_line_is_reported_and_later_runs_append_after_it(tmp_path, kept):
    records = ce.simulate(MODEL, 4, 2, 3)
    path = write(tmp_path / "log", records[:1])
    path.write_bytes(path.read_bytes() + path.read_bytes()[:kept])
    with pytest.warns(UserWarning, match="line 2 is torn"):
        assert ce.read_log(path) == records[:1]
    with pytest.warns(UserWarning, match="line 2 is torn"):
        assert ce.read_log(write(path, records[1:])) == records


def test_a_log_saved_on_windows(tmp_path):
    records = ce.simulate(MODEL, 4, 2, 2)
    path = write(tmp_path / "log", records)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert ce.read_log(path) == records


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("task,seconds\n", ValueError, "line 1 is not JSON"),
        ("[1]\n", ValueError, "not a coded-exec record"),
        ('{"version": 1, "n": "twelve"}\n', ValueError, "not a valid record"),
        ('{"version": 2}\n', ValueError, "not a valid record"),
        ('{"version": 3}\n', ce.CodedExecError, "Upgrade"),
    ],
)
def test_other_files_are_refused(tmp_path, text, error, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(error, match=message):
        ce.read_log(tmp_path / "log")


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
def test_a_write_that_is_cut_short_loses_only_its_own_record(tmp_path):
    script = """
import resource, sys, coded_exec as ce
from coded_exec.records.log import Log
records, log = ce.simulate(ce.ServiceModel(ce.Exponential(1)), 4, 2, 8), Log(sys.argv[1])
for record in records:
    room = 2500 if record.job < 6 else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    log.append(record)
"""
    assert python("-c", script, tmp_path / "log").stderr.count("cannot write to the log") == 1
    with pytest.warns(UserWarning, match="line 3 is torn"):
        assert [record.job for record in ce.read_log(tmp_path / "log")] == [0, 1, 6, 7]


@pytest.mark.parametrize("field", ["n", "k", "chunks"])
def test_a_record_of_no_tasks_is_refused_with_its_line(tmp_path, field):
    first = json.loads((ROOT / "tests/samples/log-version-1.jsonl").read_text().splitlines()[0])
    (tmp_path / "run.jsonl").write_text(json.dumps(first | {field: 0}))
    with pytest.raises(ValueError, match=r"line 1 .* at least 1"):
        ce.read_log(tmp_path / "run.jsonl")
