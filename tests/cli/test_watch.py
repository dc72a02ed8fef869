import os
import pty
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

from support import ROOT, cli

import coded_exec as ce
from coded_exec.records import Recorder
from coded_exec.records.status import WorkerRow

HOSTILE = "[bold]x[/] \x1b]0;title\x07"


def test_off_a_terminal_it_prints_once(tmp_path):
    with closing(Recorder(tmp_path / "log")) as recorder:
        for record in ce.simulate(ce.ServiceModel(ce.Exponential(1)), 4, 2, 12):
            recorder.write(replace(record, name=HOSTILE))
        recorder.event("died", HOSTILE)
        recorder.log.append_status("r", ce.Status((WorkerRow(0, 1, HOSTILE, "stopped"),), 12, 1, 5), False)
    shown = cli("watch", tmp_path / "log").stdout
    assert "12 done, 1 running, 5 queued; worker 0 is stopped" in shown
    assert shown.count("[bold]x[/] \\x1b]0;title\\x07") == 3 and "\x1b" not in shown
    assert "driver may have died" in cli("watch", ROOT / "tests/samples/log-version-2.jsonl").stdout
    assert "computed" in cli("watch", ROOT / "tests/samples/log-version-1.jsonl").stdout
    assert (
        cli("watch", tmp_path / "none").stderr == f"error: {tmp_path / 'none'}: No such file or directory\n"
    )


def test_in_a_terminal_it_follows_the_log_through_a_half_written_line(tmp_path):
    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(ours, 4096)
        return shown

    with closing(Recorder(tmp_path / "source")) as recorder:
        recorder.event("died", "the first")
        recorder.event("died", "the second")
    text, (ours, theirs) = (tmp_path / "source").read_bytes(), pty.openpty()
    (log := tmp_path / "log").write_bytes(text[:-30])
    command, environment = [sys.executable, "-m", "coded_exec", "watch", log], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as watching:
        os.close(theirs)
        try:
            shown = read_until(b"the first")
            with log.open("ab") as file:
                file.write(text[-30:])
            assert b"torn" not in shown + read_until(b"the second")
        finally:
            watching.send_signal(signal.SIGINT)
    os.close(ours)
    assert watching.returncode == 0
