import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coded_exec as ce
from coded_exec.data.formats import tables
from coded_exec.data.formats.matrices import read_vector
from coded_exec.data.formats.traces import read_trace

CLEAN = [[1.5, -2.25, 3000.5], [4.125, 5.0, 6.0]]


def save(folder, text, name="table.csv"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2.25,3000.5\n4.125,5,6",
        "\ufeffa,b,c\r\n1.5,-2.25,3000.5\r\n4.125,5,6\r\n",
        "Run 3, of May; final\n\nA;B;C\n1.5;-2.25;3000.5\n;;\n4.125;5;6\n\n",
        "Results,,\nExported,2024,\nx1,x2,x3\n1.5,-2.25,3000.5\n4.125,5,6\n",
        "1,5;-2,25;3000,5\n4,125;5;6\n",
        "1,5\t-2,25\t3.000,5\n4,125\t5\t6\n",
        '"1,5","-2,25","3000,5"\n"4,125","5","6"\n',
        '1.5,−2.25,"3,000.5"\n4.125,5,6\n',
        "# saved by numpy\n  1.5e0   -2.25 +3000.5\r4.125\t5  6  \r",
        "1.5, -2.25, 3000.5,\n4.125, 5, 6,\n",
        ",,,\n,1.5,-2.25,3000.5\n,4.125,5,6\n",
        ",0,1,2\n0,1.5,-2.25,3000.5\n1,4.125,5,6\n",
        '"","a","b","c"\n"r1",1.5,-2.25,3000.5\n"r2",4.125,5,6\n',
        *('"V1" "V2" "V3"\n"7" 1.5 -2.25 3000.5\n"2" 4.125 5 6\n'.replace(" ", s) for s in " \t,;"),
        '"mean x" "b" "c"\n"Fiat 128" 1.5 -2.25 3000.5\n"Volvo" 4.125 5 6\n',
        "a\tb\tc\nfirst\t1.5\t-2.25\t3000.5\nsecond\t4.125\t5\t6\n",
        '"" a b c\n1 1.5 -2.25 3000.5\n2 4.125 5 6\n',
        '"" "a" "b" "c"\n"1" 1.5 -2.25 3000.5\n"2" 4.125 5 6\n',
        "Two words\n1.5 -2.25 3000.5\n4.125 5 6\n",
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    assert ce.read_matrix(save(tmp_path, text)).tolist() == CLEAN
    assert ce.read_matrix(save(tmp_path, gzip.compress(text.encode()), "t.csv.gz")).tolist() == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n\n4,,6\n", "line 3, column 2: the cell is empty"),
        (",2,3\n4,5,6\n", "line 1, column 1: the cell is empty"),
        ("1\t2\t\n4\t5\t6\n", "line 1, column 3: the cell is empty"),
        ('x\n""\n2\n', "line 2, column 'x': the cell is empty"),
        ("1,2,3\n4,5,6\n7,8", "line 3: this row has 2 cells where the table has 3"),
        ("1 2\n4 5 6\n7 8 9\n", "line 1: this row has 2 cells"),
        ("a,b\n1,5,2,5\n3,4\n5,6\n", "line 2: .* decimal marks"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 2: .* decimal marks"),
        ("1,234;2\n3;4\n", "line 1, column 1: the comma in '1,234' may be"),
        ("1.5;2,5\n3;4\n", "line 1, column 2: the comma in '2,5' may be"),
        ("1;2\n3;4.000\n", "line 2, column 2: the point in '4.000' may group"),
        ("NA,NA\n1,2\n", "line 1, column 1: 'NA' is not a number"),
        ("x,2\n3,4\n", "line 1, column 1: 'x' is not a number"),
        ("x\nabout 2\n3\n4\n", "line 2"),
        ("1,2\n#N/A,4\n", "line 2, column 1: '#N/A'"),
        ("1,nan\n", "not a finite number"),
        ("1,(2.5)\n", "in brackets"),
        (f"1,{2**63}\n", "column 2: .* does not fit"),
        ('1,"2\n3,4\n', "quote"),
        *(("V1 V2\n1 0.5 1.5\n2 2.5 3.5\n".replace(" ", s), "line 1: .* one name fewer") for s in " \t,;"),
        ("Exported from R\n   a  b (m)\n7  0.5  1.5\n3  2.5  3.5\n", "line 2: .* one name fewer"),
        ("x\n1\t0.5\n2\t0.7\n", "one name fewer"),
        ("# name: S\n# type: sparse matrix\n# nnz: 2\n1 1 5\n2 2 7\n", "Octave"),
        ("a,b\n", "holds no numbers"),
        ("", "holds no numbers"),
        ("1,2\n".encode("utf-16"), "Save the file as UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        ce.read_matrix(save(tmp_path, text))


def test_whole_numbers_stay_exact(tmp_path):
    matrix = ce.read_matrix(save(tmp_path, f"{2**63 - 1},-3\n{2**53 + 1},0\n"))
    assert matrix.dtype == np.int64
    assert matrix.tolist() == [[2**63 - 1, -3], [2**53 + 1, 0]]


@pytest.mark.parametrize("separator", [" ", ",", ";", "\t"])
@pytest.mark.parametrize("unit", [1, 1j])
def test_what_numpy_saves_comes_back_bit_for_bit(tmp_path, separator, unit):
    matrix = np.random.default_rng(0).normal(size=(150, 4)) * unit
    np.savetxt(tmp_path / "a.txt", matrix, delimiter=separator, header="made for a test")
    assert np.array_equal(ce.read_matrix(tmp_path / "a.txt"), matrix)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\n2\n3\n", [1, 2, 3]),
        ("1,2,3\n", [1, 2, 3]),
        ('"x"\n"1" 0.5\n"2" 4\n', [0.5, 4]),
        ('Report\n""\nvalue\n1\n2\n', [1, 2]),
        ("7", [7]),
        ("1 2\n3 4\n", [[1, 2], [3, 4]]),
        ("1+2i\n-3j\n", [1 + 2j, -3j]),
    ],
)
def test_vectors(tmp_path, text, expected):
    assert read_vector(save(tmp_path, text)).tolist() == expected


def test_a_very_long_row(tmp_path):
    assert read_vector(save(tmp_path, "0.125 " * 50_000)).tolist() == [0.125] * 50_000


def test_a_column_of_decimal_commas_is_not_taken_for_two_vectors(tmp_path):
    with pytest.raises(ValueError, match="line 1: '1,5' may be two numbers"):
        read_vector(save(tmp_path, "1,5\n-2,25\n"))


@pytest.mark.parametrize(("limit", "message"), [("MAX_BYTES", "MB"), ("MAX_CELLS", "cells")])
def test_limits_hold_after_decompression(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(tables, limit, 1000)
    with pytest.raises(ValueError, match=f"over the limit of .* {message}"):
        ce.read_matrix(save(tmp_path, gzip.compress(b"1,2\n" * 1000), "t.csv.gz"))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from([*'01.,;\t "\n\n#-e(j²', "time", "NA", "9" * 20]), max_size=20))
def test_any_text_gives_finite_numbers_or_a_message_naming_the_file(tmp_path_factory, pieces):
    path = save(tmp_path_factory.getbasetemp(), "".join(pieces))
    for read in (ce.read_matrix, read_vector, lambda path: read_trace(path).seconds):
        try:
            values = read(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert values.size and np.isfinite(values).all()
