"""The scripts that run functions. Each checks its own answer, and exits if it is wrong."""

import runpy

import pytest
from support import ROOT

import coded_exec as ce


@pytest.mark.parametrize(
    ("script", "more", "oracle"),
    [
        ("grid_search", "--workers 2", "one process"),
        ("inference", "--workers 1 --batches 20", "scikit-learn"),
    ],
)
def test_it_agrees_with_its_oracle(ray_session, monkeypatch, capsys, script, more, oracle):
    monkeypatch.syspath_prepend(ROOT / "workloads")
    main = runpy.run_path(str(ROOT / "workloads" / f"{script}.py"))["main"]
    try:
        main(["--unit", "0.001", *more.split()])
    finally:
        ce.register_joblib()  # which lets go of the processes
    out = capsys.readouterr().out
    assert f"Agrees with {oracle}" in out and "speed-up" in out
