"""Events, snapshots and unfinished calls: their warnings, their lines in the log, and how they are shown."""

import json
import logging
from contextlib import closing
from dataclasses import replace

import pytest
from support import ROOT

import coded_exec as ce
from coded_exec.records import Attempt
from coded_exec.records.events import EventLogger
from coded_exec.records.log import Log
from coded_exec.records.status import WorkerRow, relative_speeds


def test_a_storm_takes_a_few_lines_and_every_event_is_counted(caplog):
    logger = EventLogger()
    for tenth in range(3000):
        logger.show(ce.Event(tenth / 10, "died", 0, "a", f"death {tenth}"))
        logger.show(ce.Event(tenth / 10, "replaced", 0, "a", "no trouble"))
    logger.tick(1000)
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert warnings[:3] == ["death 0", "death 1", "death 2"] and len(warnings) <= 9
    assert 3 + sum(int(line.split()[0]) for line in warnings[3:]) == 3000 and "death 2999" in warnings[-1]
    logger.tick(2000)
    logger.show(ce.Event(2001, "died", 0, "a", "after a calm"))
    assert caplog.messages[-1] == "after a calm"


def test_an_unfinished_call_is_read_as_one_record_until_its_whole_record_comes(tmp_path):
    def piece(arrived, *tasks):
        attempts = tuple(Attempt(task, 0, task, "a", 1.0, 1.0, 2.0, "done") for task in tasks)
        fields = {"kind": "map", "arrived": arrived, "elapsed": 4.0, "attempts": attempts, "used": tasks}
        return replace(ce.simulate(ce.ServiceModel(ce.Exponential(1)), 2, 1, 1)[0], **fields)

    with closing(Log(path := tmp_path / "log")) as log:
        log.append(piece(100, 0), unfinished=7)
        log.append(piece(104, 1), unfinished=7)
        (record,) = ce.read_log(path)
        assert (record.outcome, record.elapsed, record.used) == ("cancelled", 8, (0, 1))
        assert [(attempt.start, attempt.end) for attempt in record.attempts] == [(1, 2), (5, 6)]
        log.append(whole := piece(100, 0, 1, 2), completes=7)
    assert ce.read_log(path) == [whole]


def test_the_version_2_sample_is_read_whole():
    path = ROOT / "tests/samples/log-version-2.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert {line.get("line") for line in lines} == {None, "event", "status", "unfinished"}
    assert [vars(event) for event in ce.read_events(path)] == [
        line["event"] for line in lines if "event" in line
    ]
    *whole, unfinished = ce.read_log(path)
    assert [record.arrived for record in whole] == [line["arrived"] for line in lines if line["version"] == 1]
    assert unfinished.attempts and "killed" in unfinished.error
    assert ce.read_events(ROOT / "tests/samples/log-version-1.jsonl") == []


def test_speeds_use_a_stopped_attempt_only_as_a_bound():
    def job(*times):
        return [
            Attempt(0, 0, w, "", 2.0, 1, 1 + abs(t), "done" if t > 0 else "stopped")
            for w, t in enumerate(times)
        ]

    speeds = relative_speeds([job(1, 1, 1, -4, -0.1), job(10, 10, 10, 40, -1)], 1)
    assert speeds == pytest.approx({0: 1, 1: 1, 2: 1, 3: 0.25}, rel=0.01)


def test_a_status_shows_users_text_as_text():
    row = WorkerRow(3, 77, "10.0.0.1", "stalled", 2, "SIGSEGV", "[red]<b>x\x1b[2J", 61.0, 0.25)
    status = ce.Status((row,), 1200, 1, 0)
    assert str(status).splitlines()[0] == "1,200 done, 1 running, 0 queued; worker 3 is stalled"
    cells = ["3", "10.0.0.1", "stalled", "[red]<b>x\\x1b[2J", "61.0", "s", "0.25×", "2", "SIGSEGV"]
    assert str(status).splitlines()[-1].split() == cells
    assert "&lt;b&gt;" in status._repr_html_() and "<b>" not in status._repr_html_()
