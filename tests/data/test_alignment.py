"""The frames that `scatter` makes from several files or blocks, against what pandas reads from them all."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from pandas.testing import assert_frame_equal

import coded_exec as ce
from coded_exec.data.parts import parts_of

pytestmark = pytest.mark.usefixtures("ray_session")


def frame(index=None, **columns):
    return pd.DataFrame(columns, index)


def written(folder, files):
    named = files if isinstance(files, dict) else {f"{i}.parquet": each for i, each in enumerate(files)}
    for name, table in named.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), folder / name, write_statistics=not name.startswith("bare"))
    return [folder / name for name in named]


def scattered(data, columns=None):
    return ray.get([part.stored() for part in parts_of(data, 4, 60, columns)])


def assert_parts_of(whole, parts):
    """Each part must have the whole's types itself, which joining them first would hide."""
    start = 0
    for part in parts:
        assert_frame_equal(part, whole.iloc[start : start + len(part)], check_exact=True)
        start += len(part)
    assert start == len(whole)


def ordered(values, categories):
    return pd.Categorical(list(values), list(categories), ordered=True)


ONE = frame(a=[1.5, 2])
MONTHS = pd.period_range("2024-01", periods=2, freq="M")
LIKE_PANDAS = {
    "order": [frame(a=[1, 2], b=[3, 4]), frame(b=[5], a=[6])],
    "order of an empty file": [frame(a=[1], b=[3])[:0], frame(b=[5], a=[6])],
    "labels that are numbers": [pd.DataFrame({1: [1], 0: [2]}), pd.DataFrame({0: [3], 1: [4]})],
    "missing": [frame(a=[1], n=[2], t=["x"], b=[True], c=pd.Categorical(["u"]), p=MONTHS[:1]), frame(a=[3])],
    "narrower": [frame(a=[0.1], n=[2**40], t=["x"]), frame(a=np.float32([2]), n=np.int8([1]), t=[None])],
    "gaps": [pa.table({"n": [1], "b": [True]}), pa.table({"n": [2, None], "b": [None, False]})],
    "gaps with no statistics": {f"bare{i}.parquet": pa.table({"n": [1, x]}) for i, x in enumerate([2, None])},
    "nullable": [frame(n=pd.array([2**60 + 1, None], "Int64")), frame(n=[3])],
    "nullable later": [frame(n=[3]), frame(n=pd.array([1, None], "Int64"))],
    "categories": [
        frame(c=pd.Categorical(list("zx"), list("zqx"))),
        frame(c=pd.Categorical(["a", None, "x"])),
    ],
    "many categories": [frame(c=pd.Categorical([f"{x}{i}" for i in range(60)])) for x in "ab"],
    "ordered": [frame(c=ordered("z", "zq")), frame(c=ordered("aq", "qa"))],
    "categories, then text": [frame(c=pd.Categorical(["z"])), frame(c=["b", "a"])],
    "text, then categories": [frame(c=["b", "a"]), frame(c=pd.Categorical(["z"]))],
    "times": [frame(p=MONTHS, i=pd.interval_range(0, 2), t=MONTHS.to_timestamp().tz_localize("CET"))] * 2,
    "index": [frame(pd.Index(list(ids), name="id"), a=[1, 2]) for ids in ("pq", "zr")],
    "levels": [frame(a=[1, 2], k=list(ids), j=[7, 3]).set_index(["k", "j"]) for ids in ("pq", "zr")],
    "range, then index": [ONE, frame([9, 3, 4], a=[1.0, 2, 3])],
    "keys": {
        f"{name}/0.parquet": ONE for name in ("y=2021/c=a%2Fb", "y=10/c=x y", "y=9/c=007", "y=9/c=b%3Dc")
    },
    "keys that are not integers": {f"x={x}/n={n}/0.parquet": ONE for x, n in [(1.5, 2**40), (2, 1)]},
    "keys that some files lack": {"0.parquet": ONE, "y=2/0.parquet": ONE},
}


@pytest.mark.parametrize("case", LIKE_PANDAS)
def test_the_parts_are_slices_of_what_pandas_reads(tmp_path, case):
    paths = written(tmp_path, LIKE_PANDAS[case])
    whole = pd.read_parquet(tmp_path)
    assert_parts_of(whole, scattered(tmp_path))
    if "keys" not in case:
        assert_parts_of(whole, scattered(paths))


def test_keys_have_the_categories_of_pandas_though_the_rows_come_in_another_order(tmp_path):
    frame(a=[1.0, 2, 3], month=[1, 2, 10]).to_parquet(
        tmp_path, partition_cols="month", basename_template="{i}.pq"
    )
    whole = pd.read_parquet(tmp_path).sort_values("a", ignore_index=True)
    with pytest.warns(UserWarning, match="2 before 10") as caught:
        assert_parts_of(whole[["month", "a"]], scattered(tmp_path, ["month", "a"]))
    assert caught[0].filename == __file__


def test_a_column_that_the_first_file_lacks(tmp_path):
    written(tmp_path, [frame(a=[1]), frame(b=[2], a=[3])])
    with pytest.warns(UserWarning, match=r"1\.parquet has the column 'b'"):
        assert_parts_of(pd.read_parquet(tmp_path), scattered(tmp_path))
    assert_parts_of(frame(b=[np.nan, 2], a=[1, 3]), scattered(tmp_path, ["b", "a"]))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([frame(a=[1], b=np.float32([1])), frame(a=[1.5], b=[0.1])], frame(a=[1, 1.5], b=[1, 0.1])),
        (
            [frame(a=pd.array([1], "Int8")), frame(a=pd.array([999], "Int16"))],
            frame(a=[1, 999]).astype("Int16"),
        ),
        ([frame(a=[None]), frame(a=["x"])], frame(a=[None, "x"])),
        (
            [frame([9, 3, 4], a=[1, 2, 3]), frame(range(5, 7), a=[4, 5])],
            frame([9, 3, 4, 5, 6], a=range(1, 6)),
        ),
        ({"a=1/0.parquet": frame(a=[1]), "a=2/0.parquet": frame(a=[2])}, frame(a=[1, 2])),
        (
            {f"k={key}/0.parquet": frame(a=[1]) for key in ("x", "__HIVE_DEFAULT_PARTITION__")},
            frame(a=[1, 1], k=pd.Categorical([None, "x"])),
        ),
    ],
)
def test_what_pandas_would_lose_or_fail_on_is_kept(tmp_path, files, expected):
    written(tmp_path, files)
    assert_parts_of(expected, scattered(tmp_path))


def test_an_index_that_is_asked_for_is_a_column_and_the_others_keep_their_types(tmp_path):
    whole = frame(id=["p", "q"], month=MONTHS, n=pd.array([1, None], "Int64"))
    written(tmp_path, [whole.set_index("id")])
    assert_parts_of(whole, scattered(tmp_path, list(whole)))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            [frame(a=[1]), frame(a=["x"])],
            r"'a' has unlike types: int64 in .*0\.parquet, and .*string in .*1\.par",
        ),
        ([frame(a=[1]), frame(a=MONTHS)], "'a' has unlike types"),
        ([frame(a=[2**53 + 1]), frame(a=[0.5])], r"0\.parquet: column 'a' holds int64 here"),
        ([frame(c=ordered("l", "lh")), frame(c=ordered("m", "lmh"))], "'c' is ordered as 'l', 'm', 'h' in"),
    ],
)
def test_files_that_cannot_agree(tmp_path, files, words):
    written(tmp_path, files)
    with pytest.raises(ValueError, match=words):
        scattered(tmp_path)


def test_the_blocks_of_a_dataset_agree():
    import ray.data

    blocks = [
        frame(a=[1, 2], c=pd.Categorical(["z", "x"]), month=MONTHS),
        frame(month=MONTHS, c=pd.Categorical(["a", "x"]), n=[7, 8], a=[0.5, 3]),
    ]
    whole = pd.concat(blocks, ignore_index=True).astype({"c": pd.CategoricalDtype(list("xza"))})
    assert_parts_of(whole, scattered(ray.data.from_arrow([pa.table(block) for block in blocks])))
    images = [np.ones((2, 3, 3)), np.ones((2, 4, 4))]
    shapes = [
        np.asarray(image).shape for part in scattered(ray.data.from_numpy(images)) for image in part["data"]
    ]
    assert shapes == [(3, 3), (3, 3), (4, 4), (4, 4)]


@pytest.mark.parametrize(
    ("log", "rows", "words"),
    [("metadata/v1.metadata.json", "data/y=1", "an Iceberg table"), ("_delta_log/0.json", "y=1", "a Delta")],
)
def test_a_table_with_a_log_is_refused_at_any_level(tmp_path, log, rows, words):
    (path,) = written(tmp_path, {f"table/{rows}/0.parquet": ONE})
    (tmp_path / "table" / log).parent.mkdir()
    (tmp_path / "table" / log).write_text("{}")
    for folder in tmp_path / "table", path.parent, path.parent.parent:
        for read in ce.read_matrix, scattered:
            with pytest.raises(ValueError, match=f"table is {words}.*Ray Dataset"):
                read(folder)
    with pytest.raises(ValueError, match=words):
        ce.read_matrix(tmp_path)
