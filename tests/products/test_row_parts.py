"""A matrix in row parts, which Ray tasks read and encode."""

import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import lsqr, svds
from support import eventually, kill

import coded_exec as ce
from coded_exec.products.row_parts import RowParts


def save(folder, *parts):
    paths = []
    for index, part in enumerate(parts):
        if sparse.issparse(part):
            sparse.save_npz(path := folder / f"{index}.npz", part)
        else:
            np.save(path := folder / f"{index}.npy", part)
        paths.append(path)
    return paths


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def thin(*shape):
    return sparse.random_array(shape, density=0.2, rng=np.random.default_rng(shape))


def whole(parts):
    return np.vstack([part.toarray() if sparse.issparse(part) else part for part in parts])


PARTS = {
    "dense": [normal(40, 30), 1e9 * normal(1, 30), np.zeros((3, 30)), np.asfortranarray(normal(17, 30))],
    "sparse": [thin(40, 30), sparse.csr_array((5, 30)), thin(23, 30).tocsc()],
    "mixed": [normal(4, 30).astype(">f4"), thin(25, 30), normal(11, 30) > 0, 1j * normal(10, 30)],
}


@pytest.mark.parametrize(
    "options", [{}, {"code": "sparse"}, {"code": "reed-solomon"}, {"chunks": 2}], ids=str
)
@pytest.mark.parametrize("kind", PARTS)
def test_parts_multiply_as_the_whole_does(cluster, tmp_path, kind, options):
    matrix, x = whole(PARTS[kind]), normal(30, 2)
    cluster.stragglers = ce.Stragglers.fixed({0: 50, 4: 50, 8: 50})
    with cluster.encode(save(tmp_path, *PARTS[kind]), 9, **options) as A:
        assert (A.shape, A.dtype) == (matrix.shape, matrix.dtype)
        assert (abs(A @ x - matrix @ x).max(axis=1) <= 1e-9 * np.linalg.norm(matrix, axis=1)).all()


def test_large_and_small_parts_keep_their_order_and_show_progress(cluster, tmp_path, monkeypatch, capsys):
    parts = [normal(rows, 500) * rows for rows in (5, 4000, 7, 3001, 20, 21)]
    monkeypatch.chdir(tmp_path)  # Ray's processes stay where they were
    with cluster.encode([path.name for path in save(tmp_path, *parts)], 9, progress=True) as A:
        assert_allclose(A @ np.ones(500), whole(parts).sum(axis=1), atol=1e-6)
    assert {"checking parts: 6/6", "encoding parts: 3/3"} <= {
        line.split(",")[0] for line in capsys.readouterr().err.splitlines()
    }


def test_integer_parts_stay_exact(cluster, tmp_path):
    parts = [np.full((10, 2), 2**61 + 1), sparse.csr_array(np.eye(2, dtype=np.int8))]
    cluster.stragglers = ce.Stragglers.fixed({0: 50})
    with cluster.encode(save(tmp_path, *parts), 9, code="reed-solomon") as A:
        assert (A @ [1, 2]).tolist() == [3 * 2**61 + 3] * 10 + [1, 2]


def test_the_driver_holds_no_shards_of_small_parts(cluster, tmp_path):
    (path,) = save(tmp_path, normal(90, 1000))
    before = psutil.Process().memory_info().rss
    with cluster.encode([path] * 300, 9) as A:  # 290 MB of shards
        assert psutil.Process().memory_info().rss - before < 70e6
        assert_allclose(A @ np.ones(1000), np.tile(normal(90, 1000).sum(axis=1), 300), atol=1e-8)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (Path.unlink, "No such file.*Every node"),
        (lambda path: path.write_text("1,2,3\n"), "not from numpy.save"),
        (lambda path: path.write_bytes(path.read_bytes()[:-8]), "truncated"),
        (lambda path: np.save(path, np.array([[None] * 3])), "pickle"),
        (lambda path: np.save(path, np.ones(3)), "rows and columns"),
        (lambda path: np.save(path, np.ones((0, 3))), "empty"),
        (lambda path: np.save(path, np.ones((2, 4))), "same number of columns"),
        (lambda path: np.save(path, [[1, np.nan, 3]]), "NaN"),
    ],
)
def test_a_bad_part_is_named(cluster, tmp_path, spoil, cause):
    paths = save(tmp_path, *normal(3, 10, 3))
    spoil(paths[1])
    with pytest.raises(ValueError, match=cause) as raised:
        cluster.encode(paths, 9)
    assert str(paths[1]) in str(raised.value)
    assert "Traceback" not in str(raised.value)


def test_what_is_not_a_list_of_parts(cluster, tmp_path):
    (path,) = save(tmp_path, normal(10, 3))
    for given, remedy in [
        (path, "read_matrix"),
        (tmp_path.glob("*.npy"), "sorted"),
        ({path}, "sorted"),
        ([], "no file matched"),
    ]:
        with pytest.raises((TypeError, ValueError), match=remedy):
            cluster.encode(given, 9)


def test_lsqr_and_svds_run_on_parts(cluster, tmp_path):
    parts, y = [normal(4000, 8), 5 * normal(33, 8).astype("f4"), normal(150, 8)], normal(4183)
    cluster.stragglers = ce.Stragglers.fixed({1: 50, 2: 50, 7: 50})
    with cluster.encode(save(tmp_path, *parts), 9, transpose=True) as A:
        assert_allclose(lsqr(A, y, atol=1e-12, btol=1e-12)[0], np.linalg.lstsq(whole(parts), y)[0], atol=1e-9)
        assert_allclose(svds(A, 2, rng=0)[1][::-1], np.linalg.svdvals(whole(parts))[:2])


def rewrite(path):
    """Other numbers, under the same size and time."""
    before = path.stat()
    np.save(path, -np.load(path))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [rewrite, Path.unlink])
def test_a_part_that_changes_between_the_passes(cluster, tmp_path, monkeypatch, change):
    paths, encode = save(tmp_path, *normal(2, 10, 3)), RowParts.encode
    monkeypatch.setattr(RowParts, "encode", lambda *given: change(paths[1]) or encode(*given))
    with pytest.raises(ce.CodedExecError, match=r"1\.npy has changed or gone"):
        cluster.encode(paths, 9)


def test_a_killed_worker_takes_its_shard_from_the_object_store(small, tmp_path):
    parts = normal(2, 300, 200)
    paths = save(tmp_path, *parts)
    with small.encode(paths, 4) as A:
        rewrite(paths[0])
        paths[1].unlink()
        pid = small.workers[0].pid
        kill(small, 0)
        eventually(lambda: small.workers[0].pid != pid and small.workers[0].state == "up")
        assert_allclose(A @ np.ones(200), whole(parts).sum(axis=1), atol=1e-9)
