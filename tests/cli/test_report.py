import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from support import cli

import coded_exec as ce

HOSTILE = "</title></td><script>document.body.remove()</script><img src=x> $\\frac{$"
# A page from a log has no script and forbids any, so a frame around it looks inside.
INSPECTOR = """<iframe src="report.html" width="400"></iframe><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.body.textContent = [
    `images=${all("img").map(image => image.naturalWidth > 0)}`,
    `scripts=${all("script").length}`,
    `bars=${all(".lane .stopped").filter(bar => bar.offsetWidth > 5 && bar.offsetHeight > 5).length > 0}`,
    `straggler=${all("#workers .straggler td")[0].innerText}`,
    `fits=${page.documentElement.scrollWidth <= 400}`,
    `name=${page.body.innerText.includes("<script>document.body.remove()")}`,
  ].join(" ");
};
</script>"""


@pytest.fixture(scope="module")
def report(tmp_path_factory, ray_session):
    """A real log with products, chunks, a timeout and a map, and then a torn line."""
    folder = tmp_path_factory.mktemp("report")
    log, matrix, x = folder / "run.jsonl", np.arange(120.0).reshape(30, 4), np.ones(4)
    stragglers = ce.Stragglers(ce.ServiceModel(ce.Exponential(1)), unit=0.002)
    with ce.Cluster(3, log=log, stragglers=stragglers) as cluster:
        for k in 1, 3:
            cluster.encode(matrix, k, name=HOSTILE) @ x
        cluster.stragglers = ce.Stragglers.fixed({1: 30})
        coded = cluster.encode(matrix, 2, chunks=2)
        for _ in range(30):
            coded @ x
        with pytest.raises(ce.JobTimeout):
            cluster.encode(matrix, 3).run(x, timeout=0.5)
        cluster.stragglers = None
        cluster.map(abs, range(6), backup=None)
    with log.open("ab") as file:
        file.write(b'{"version":1,"ki')
    return folder, cli("report", log, "-o", folder / "report.html")


def test_a_real_log(report):
    folder, run = report
    last = len(next(folder.glob("*.jsonl")).read_bytes().splitlines())
    assert run.returncode == 0 and "34 jobs" in run.stdout and f"line {last} is torn" in run.stderr
    html = (folder / "report.html").read_text("utf-8")
    for words in "1 did not finish", "No answer from worker 1", "map of 6 items, no backups", "2 chunks":
        assert words in html


def test_in_a_browser(report):
    if not (browser := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    folder, _ = report
    (folder / "inspector.html").write_text(INSPECTOR)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", (folder / "inspector.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert dict(re.findall(r"(\w+)=([\w,]+)", dom)) == {
        "images": "true,true,true,true",
        "scripts": "0",
        "bars": "true",
        "straggler": "1",
        "fits": "true",
        "name": "true",
    }


def test_an_empty_log(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.jsonl").touch()
    assert command("report", "run.jsonl").returncode == 0
    assert "holds no jobs" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.jsonl"], "absent.jsonl: No such file"),
        (["times.csv"], "line 1 is not JSON"),
        (["times.csv", "-o", "./times.csv"], "is the log itself"),
    ],
)
def test_refusals(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "times.csv").write_text("a,b\n")
    run = command("report", *arguments)
    assert run.returncode == 1 and message in run.stderr and "Traceback" not in run.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a,b\n"]
