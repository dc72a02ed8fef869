"""Every example in the README, the docs and the docstrings holds, and every link leads somewhere."""

import ast
import doctest
import importlib
import os
import re
import shlex

import pytest
from support import ROOT
from typer.testing import CliRunner

import coded_exec as ce
from coded_exec.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.M | re.S)
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text())]
# A comment that states the line's result: a number, as in "# 6, as in the paper", or tuples of them.
STATED = re.compile(r"# (?:(?P<number>\d+(?:\.\d+)?)(?:,|$)|(?P<tuples>(?:\([\d, ]+\) ?)+))")
WITH_DOCTESTS = [path for path in sorted((ROOT / "src").rglob("*.py")) if ">>> " in path.read_text()]


class LentCluster:
    """The shared workers, in place of a cluster that an example would start. Closing it only ends the loan."""

    def __init__(self, cluster, stragglers):
        vars(self)["_cluster"] = cluster
        cluster.stragglers = stragglers

    def __getattr__(self, name):
        assert self._cluster, "the example uses a cluster that it has closed"
        return getattr(self._cluster, name)

    def __setattr__(self, name, value):
        setattr(self._cluster, name, value)

    def close(self, *_):
        vars(self)["_cluster"] = None

    def __enter__(self):
        return self

    __exit__ = close


@pytest.fixture
def lend_workers(small, monkeypatch):
    """An example that asks for four workers and at most for stragglers gets the shared ones. Others get their own."""
    real = ce.Cluster

    def cluster(workers, **options):
        if workers == 4 and options.keys() <= {"stragglers"}:
            return LentCluster(small, options.get("stragglers"))
        return real(workers, **options)

    monkeypatch.setattr(ce, "Cluster", cluster)


def run_python(text, page, names, capsys):
    """Runs a block, and checks each expression or `print` whose comment states its result."""

    def check(value, comment):
        stated = STATED.search(comment)
        shown = capsys.readouterr().out.splitlines()[-1] if value is None else value
        if stated["tuples"]:
            assert str(shown).startswith(stated["tuples"].strip()), comment
        else:
            decimals = len(stated["number"].partition(".")[2])
            assert f"{float(shown):.{decimals}f}" == stated["number"], comment

    tree, lines = ast.parse(text), text.splitlines()
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and STATED.search(line := lines[node.end_lineno - 1]):
            node.value = ast.Call(ast.Name("_check", ast.Load()), [node.value, ast.Constant(line)], [])
    names["_check"] = check
    exec(compile(ast.fix_missing_locations(tree), page.name, "exec"), names)


def run_commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    commands = [words for line in lines if (words := shlex.split(line, comments=True))]
    for program, *arguments in commands:
        assert program == "coded-exec", "commands that the tests cannot run belong in an `sh` block"
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0 and result.output, result.output


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run_and_give_what_they_say(page, lend_workers, tmp_path, monkeypatch, capsys):
    if "import torch" in page.read_text() and os.environ.get("CI") != "true":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            run_python(text, page, names, capsys)
        else:
            run_commands(text)


@pytest.mark.parametrize("path", WITH_DOCTESTS, ids=lambda path: path.stem)
def test_the_docstrings_examples_hold(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts))
    failed, tried = doctest.testmod(module)
    assert tried and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
