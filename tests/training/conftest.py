"""The tests of `coded_exec.torch`. The folder has another name, since `tests/` is on the import path."""

import importlib.util
import os

# CI must run them, so there a missing PyTorch is an error. Its runs on other versions name no file of this folder.
if not importlib.util.find_spec("torch") and os.environ.get("CI") != "true":
    collect_ignore_glob = ["test_*.py"]
