import base64
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import coded_exec as ce
from coded_exec.records import Attempt
from coded_exec.report import sweep
from coded_exec.report.groups import JobGroup, job_groups
from coded_exec.report.page import page
from coded_exec.report.standings import standings
from coded_exec.report.timeline import timeline

MODEL = ce.Stragglers(ce.ServiceModel(ce.Exponential(1), "data", 1), unit=0.1)
HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(1)> $\\frac{$ {{ 7 * 7 }} 節'


class Page(HTMLParser):
    def __init__(self, records, title="log", events=()):
        super().__init__()
        self.tags, self.text, self.html = [], "", page(records, title, events)
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f" {data}"


def slow_worker(factor):
    return ce.Stragglers.custom(lambda job, n, size, rng: rng.exponential(1, n) * [1, 1, 1, 1, factor, 1])


def long_map(items, workers):
    attempts = [
        Attempt(i, 0, i % workers, "a", 1, i // workers, i // workers + 0.9, "done") for i in range(items)
    ]
    attempts[7] = Attempt(7, 0, workers, "b", 1, 0, items, "stopped")
    job = ce.simulate(MODEL, 2, 1, 1)[0]
    fields = {"kind": "map", "k": items, "code": None, "policy": {"name": "never"}, "limit": None}
    return replace(job, elapsed=float(items), attempts=tuple(attempts), **fields)


def test_the_table_gives_the_mean_beside_theory():
    records = [replace(job, elapsed=job.elapsed + 0.002) for job in ce.simulate(MODEL, 4, 2, 50)]
    text = Page(records).text
    assert f" {1000 * np.mean([job.elapsed for job in records]):.1f} ± " in text
    assert f" {100 * (2 + 1 / 4 + 1 / 3):.1f}" in text
    assert " 2.00 (" in text


def test_sums_and_products_with_no_k_are_named_by_their_own_arguments_and_have_no_theory():
    records = [
        job
        for t in (0, 1)
        for more in ({}, {"parts": 16})
        for job in ce.simulate(MODEL, 4, jobs=9, tolerate=t, **more)
    ]
    text = Page(records).text
    for words in (
        "4 settings",
        "no k, tolerate = 1",
        "sum over 16 parts, tolerate = 0",
    ):
        assert words in text
    assert "theory" not in text
    assert "k = " not in text
    assert "chunks" not in text


def test_a_run_s_table_has_a_row_for_no_k():
    runs = {k: JobGroup(ce.simulate(MODEL, 4, k, 20)) for k in (3, 4, None)}
    assert list(sweep.table(runs, dict.fromkeys(runs, 0)).columns[0].cells) == ["3", "4", "no k"]
    means = [np.mean([job.elapsed for job in jobs.records]) for jobs in runs.values()]
    assert f"tolerate=1, jobs took {means[2] / min(means[:2]):.2f}×" in sweep.verdict(runs)


def test_a_worker_with_large_batches_is_no_straggler():
    sizes = [100, 1, 1, 1]
    attempts = [
        Attempt(i, 0, i % 4, "a", sizes[i % 4], 0, sizes[i % 4] * (1 + i % 7 / 50), "done")
        for i in range(400)
    ]
    workers, _ = standings([replace(long_map(10, 2), attempts=tuple(attempts))])
    assert not any(one.slow for one in workers)


def test_like_jobs_are_pooled_and_unlike_ones_are_not():
    job = ce.simulate(MODEL, 4, 2, 1)[0]
    alike = [job, replace(job, run="other", seed=9, job=5, outcome="timeout")]
    changes = {
        "k": 3,
        "name": "B",
        "kind": "probe",
        "chunks": 2,
        "direction": "transpose",
        "stragglers": None,
    }
    others = [replace(job, **{field: value}) for field, value in changes.items()]
    others += [*ce.simulate(MODEL, 4, 2, 1, backup=ce.After(1)), *ce.simulate(MODEL.model, 4, 2, 1)]
    assert [len(group.records) for group in job_groups(alike + others)] == [2] + [1] * len(others)


def test_text_from_a_log_stays_text():
    records = [
        replace(
            job,
            **dict.fromkeys(["name", "error", "transport"], HOSTILE),
            run=HOSTILE + str(job.job % 2),
            outcome="failed" if job.job == 0 else "done",
            policy={"name": HOSTILE},
            stragglers={"kind": HOSTILE, "unit": HOSTILE, "model": {"distribution": [HOSTILE]}},
            attempts=tuple(Attempt(i, 0, i, HOSTILE + str(i), 1, 0, 0.1, "done") for i in range(2)),
        )
        for k in (1, 2)
        for job in ce.simulate(MODEL, 2, k, 3)
    ]
    hostile = Page(records, HOSTILE)
    assert hostile.text.count(HOSTILE) > 15
    assert "script" not in {tag for tag, _ in hostile.tags}
    assert {name for _, attributes in hostile.tags for name in attributes}.isdisjoint({"onerror"})
    for image in (attributes["src"] for tag, attributes in hostile.tags if tag == "img"):
        plot = ElementTree.fromstring(base64.b64decode(image.removeprefix("data:image/svg+xml;base64,")))
        assert not any(element.tag.endswith(("script", "img")) for element in plot.iter())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"outcome": "timeout", "error": "no answer", "attempts": (), "elapsed": 0.0}, "No task was started"),
        ({"stragglers": None, "limit": None, "drawn": None}, "Measured times"),
        ({"limit": 0.0, "elapsed": 0.0}, "1 job in 1 setting"),
        ({"stragglers": ce.Stragglers(ce.ServiceModel(ce.Pareto(1, 0.2))).description}, "∞"),
        ({"stragglers": ce.Stragglers.fixed({3: 30}).description}, "worker 3 takes 30 s"),
        (
            {"stragglers": ce.Stragglers(ce.ServiceModel(ce.Empirical(range(5000)))).description},
            "5,000 values",
        ),
    ],
)
def test_odd_jobs(change, words):
    assert words in Page([replace(ce.simulate(MODEL, 4, 2, 1)[0], **change)]).text


def test_a_large_log_gives_a_small_page():
    jobs = ce.simulate(MODEL, 4, 2, 20_000)
    records = [replace(job, name=str(job.job) * 100, run=str(job.job)) for job in jobs[:1000]] + jobs[1000:]
    html = page([*records, long_map(50_000, 200)], "log")
    assert len(html) < 800_000
    assert "20,001 jobs in 1,002 settings" in html
    assert not re.search(r"(src|href)=\"(?!data:|#)", html)


def test_a_crowded_timeline_keeps_the_item_that_held_it_up():
    line = timeline(long_map(50_000, 200))
    (bar,) = line.lanes[200]
    assert (bar.attempt.task, bar.outcome, bar.end) == (7, "stopped", 50_000)
    assert len(line.lanes) + line.hidden == 201
    assert sum(map(len, line.lanes.values())) < 300


@pytest.mark.parametrize(
    "strategy",
    [
        {"k": 6},
        {"k": 4},
        {"k": 4, "chunks": 3},
        {"k": 5, "backup": ce.After(2)},
        {"tolerate": 2},
        {"parts": 20},
    ],
    ids=str,
)
@pytest.mark.parametrize("factor", [1, 4])
def test_a_slow_worker_stands_out_and_no_other(strategy, factor):
    workers, _ = standings(ce.simulate(slow_worker(factor), 6, jobs=150, **strategy))
    assert [one.worker for one in workers if one.slow] == [4] * (factor > 1)


def test_it_opens_with_what_happened_and_leaves_out_theory_where_there_is_none():
    records = [replace(job, name=HOSTILE) for job in ce.simulate(slow_worker(50), 6, 5, 200)]
    events = [ce.Event(time, "died", 2, HOSTILE, f"worker 2 died: {HOSTILE}") for time in (0.5, 150)]
    shown, spared = Page(records, events=events), sum(5 in job.used for job in records)
    assert "Slow: worker 4" in shown.text and f"Died: worker 2 on {HOSTILE} (2 times)" in shown.text
    assert f"A spare won in {spared} of 200 " in shown.text and "theory" not in shown.text
    assert [attributes.get("class") for _, attributes in shown.tags].count("mark trouble") == 2
    assert "script" not in dict(shown.tags)
    plot = base64.b64decode(re.search('base64,([^"]*)', shown.html)[1]).decode()
    assert "1: &quot;&gt;&lt;script&gt;" in plot.replace('"', "&quot;") and "<script" not in plot


@pytest.mark.parametrize("more", [{"parts": 12}, {}], ids=["sum", "no k"])
def test_spares_win_only_against_a_late_worker(more):
    for late, won in (0.01, 0), (5, 20):
        stragglers = ce.Stragglers.fixed({0: late, 1: 0.01, 2: 0.01, 3: 0.01})
        assert f"A spare won in {won} of 20 " in Page(ce.simulate(stragglers, 4, None, 20, **more)).text
