"""A name in the source stands for one thing, so that a search for it finds that thing."""

import ast
from collections import Counter

from support import ROOT

FILES = sorted((ROOT / "src").rglob("*.py"))


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_classes_share_a_name():
    nodes = (node for file in FILES for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    assert repeated(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef)) == []


def test_no_two_files_share_a_name():
    assert repeated(file.name for file in FILES) == ["__init__.py"]
