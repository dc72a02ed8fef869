import sys
import warnings
from types import SimpleNamespace

import pytest

from coded_exec.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `coded-exec` as `support.cli` does, but in this process, which saves a second of imports."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["coded-exec", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            main()
        stdout, stderr = capsys.readouterr()
        if isinstance(message := stop.value.code, str):  # Python would print it, and exit with 1
            return SimpleNamespace(returncode=1, stdout=stdout, stderr=f"{stderr}{message}\n")
        return SimpleNamespace(returncode=stop.value.code, stdout=stdout, stderr=stderr)

    return run
