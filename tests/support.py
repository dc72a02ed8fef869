"""What several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def shared(relative):
    """A path under ../shared. The test skips where that folder is absent, but never in CI."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"../shared/{relative} is absent")
    return path


def python(*arguments, timeout=200, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)


def cli(*arguments, **options):
    return python("-m", "coded_exec", *arguments, **options)
