import json
from xml.etree import ElementTree

import pytest

import coded_exec as ce
from coded_exec.records.log import Log

MILLISECONDS = [1000 + 37 * i % 400 + 9000 * (i % 25 == 0) for i in range(300)]


@pytest.fixture
def planned(command):
    def run(*arguments):
        done = command("plan", *arguments, "--workers", "12", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout, parse_constant=pytest.fail)

    return run


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("task,seconds\n" + "".join(f"{i},{ms / 1000}\n" for i, ms in enumerate(MILLISECONDS)))
    return path


def test_it_explains_the_choice_and_draws_it(command, trace, tmp_path):
    done = command("plan", trace, "--workers", "12", "--details", "--plot", tmp_path / "plan.svg")
    k = ce.best_k(ce.ServiceModel(ce.Empirical(MILLISECONDS)), 12)
    for words in f"cluster.encode(matrix, k={k})", "95% interval", "Runners-up", "hedged coding", "additive:":
        assert words in done.stdout
    assert ElementTree.parse(tmp_path / "plan.svg").getroot().tag.endswith("svg")


def test_a_trace_as_people_save_it_gives_the_same_plan(planned, trace, tmp_path):
    messy = tmp_path / "messy.csv"
    rows = "".join(f"{i};7;{ms}\r\n\r\n" for i, ms in enumerate(MILLISECONDS))
    messy.write_text(f"Stage 4\r\n\r\nTASK;WAIT (MS);RUN (MS)\r\n{rows}")
    clean = planned(trace, "--scaling", "server", "--strategies", "mds")
    other = planned(messy, "--scaling", "Server", "--strategies", "MDS", "--column", "run ms")
    assert other["k"] == clean["k"]
    assert other["time"] == pytest.approx(clean["time"])


def test_a_log_shows_its_scaling_and_an_infinite_gain_is_valid_json(planned, tmp_path):
    model, log = ce.ServiceModel(ce.Exponential(5), "data", 5), Log(tmp_path / "run.jsonl")
    for record in ce.simulate(model, 12, 12, 60) + ce.simulate(model, 12, 6, 60, seed=1):
        log.append(record)
    log.close()
    result = planned(tmp_path / "run.jsonl", "--arrival-rate", "0.06", "--strategies", "mds")
    assert (result["scaling"], result["stopped"], result["gain"]) == ("data", 360, "inf")


def test_a_log_gives_the_workers_and_the_last_jobs_give_the_plan(command, tmp_path):
    def draw(job, n, size, rng):
        return size * rng.uniform(1, 1.05, n) * [1, 1, 1, 1 if job < 200 else 5]

    log = Log(tmp_path / "run.jsonl")
    for record in ce.simulate(ce.Stragglers.custom(draw), 4, 4, 230):
        log.append(record)
    log.close()
    text = " ".join(command("plan", tmp_path / "run.jsonl", "--last", "60").stdout.split())
    for words in "on 4 workers", "gain:", "cost:", "measured mean", "--last 30":
        assert words in text
    assert "Runners-up" not in text
    assert "p-value" not in text


def test_a_missing_file_is_one_line(command, tmp_path):
    done = command("plan", tmp_path / "absent.csv", "--workers", "12")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "absent.csv" in done.stderr
