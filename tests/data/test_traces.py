import csv

import pytest
from support import shared

from coded_exec.data.formats.traces import read_trace


@pytest.fixture
def read(tmp_path):
    def read(text, column=None):
        (tmp_path / "trace.csv").write_text(text, encoding="utf-8")
        return read_trace(tmp_path / "trace.csv", column)

    return read


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("1.5\n30\n", None),
        ("1.5, 30", None),
        ("task,seconds\n0,1.5\n1,30\n", None),
        ("Stage 4 of the job\n\nTASK;SECONDS\n0;1,5\n;\n1;30\n", None),
        ("name,Start Time,Duration (ms)\na,100,1500\nb,200,30000\n", None),
        ("task\tdurationMs\n0\t1500\n1\t30000\n", None),
        ("task time [µs]\n0 1500000\n1 30000000\n", None),
        ("# Task times in ms\n1500\n30000\n", None),
        ("task,time_min\n0,0.025\n1,0.5\n", None),
        ("task,min_time\n0,1.5\n1,30\n", None),
        ('task,seconds,note\n0,1.5,"slow, then\nfast"\n1,30,\n', None),
        ("cpu_s,wall_ms\n1,1500\n2,30000\n", "Wall MS"),
        ("0 1.5\n1 30\n", "2"),
    ],
)
def test_a_trace_as_people_save_it_gives_the_same_seconds(read, text, column):
    assert read(text, column).seconds == pytest.approx([1.5, 30], rel=1e-15)


def test_the_other_columns(read):
    trace = read("Executor ID,Host,task_size,Censored,seconds\n1,a,2,TRUE,3\n07, b ,0.5,0,4\n")
    assert trace.workers.tolist() == ["1", "07"]
    assert trace.nodes.tolist() == ["a", "b"]
    assert trace.sizes.tolist() == [2, 0.5]
    assert trace.censored.tolist() == [True, False]
    bare = read("seconds,input_size,worker\n3,100,\n")
    assert (bare.workers, bare.nodes, bare.sizes, bare.censored) == (None,) * 4


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("cpu_time,wall_time\n1,2\n", None, "--column one of 'cpu_time', 'wall_time'"),
        ("task,end_time\n0,1700000000\n", None, "--column"),
        ("0 1.5\n1 30\n", None, "--column a position from 1 to 2"),
        ("1,5\n2,25\n", None, "decimal marks"),
        ("seconds\n1,5\n2,25\n", None, "decimal marks"),
        ("task,seconds\n0,1,5\n1,2,25\n", None, "line 2: .* decimal marks"),
        ("a,b\n1,2\n", "c", "no column named 'c'"),
        ("task,seconds\n0,1\n1,-2\n", None, "line 3, column 'seconds': a time must be at least 0"),
        ("task,seconds\n0,\n1,2\n", None, "line 2, column 'seconds': the cell is empty"),
        ("host,seconds\na,\nb,2\n", None, "line 2, column 'seconds': the cell is empty"),
        ("host,seconds\na,failed\nb,2\n", None, "cannot tell which column"),
        ("size,seconds\n0,1\n", None, "a size must be above 0"),
        ("censored,seconds\nmaybe,1\n", None, "write true or false"),
    ],
)
def test_a_doubtful_trace_is_refused_with_its_cause(read, text, column, message):
    with pytest.raises(ValueError, match=message):
        read(text, column)


def test_a_real_trace():
    path = shared("data/traces/spark_stage_544.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    trace = read_trace(path)
    assert trace.seconds.tolist() == [float(row["seconds"]) for row in rows]
    assert trace.workers.tolist() == [row["worker"] for row in rows]
