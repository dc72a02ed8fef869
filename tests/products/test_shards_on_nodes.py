"""Where shards are kept when there are several Ray nodes, and how they come back."""

import gc
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import eventually

import coded_exec as ce


def test_shards_go_to_their_nodes_and_are_rebuilt_unless_their_source_has_changed(three_nodes, tmp_path):
    printed = "\n".join(three_nodes.run(__file__, tmp_path))
    assert re.search(r"refused: .*changed\.npy has changed or gone", printed), printed


def lose_a_node(nodes):
    """Runs in the driver of `three_nodes`, on a head with no CPUs."""
    import ray

    from coded_exec.backend.process_state import setting
    from coded_exec.codes.encoding import scheme
    from coded_exec.codes.layout import layout
    from coded_exec.products.matrix_sources import source_of

    def holders(reference):
        def known():
            return ray.experimental.get_object_locations([reference])[reference]["node_ids"]

        eventually(known)  # Ray learns of a place a little after the object is there
        return known()

    matrix = np.random.default_rng(0).standard_normal((600, 200))
    for name, rows in {"top": matrix[:300], "bottom": matrix[300:], "changed": matrix}.items():
        np.save(f"{name}.npy", rows)
    with (
        setting(tempfile, "tempdir", os.getcwd()),
        ce.Cluster(2, address=nodes.address, timeout=60) as cluster,
    ):
        homes = [worker.node_id for worker in cluster.workers]
        assert sorted(homes) == sorted(nodes.ids[1:])
        sources = [
            lambda: matrix,
            lambda: [matrix[:300], matrix[300:].astype(">f8")],
            lambda: [ray.put(matrix[:300]), ray.put(matrix[300:])],
            lambda: ["top.npy", "bottom.npy"],
        ]
        for given in sources:
            for source in (forward := source_of(given(), 60, False)), forward.transposed():
                _, shards, _ = source.encode(
                    scheme(layout(None, 2, 2), source.surveys, default_code=True), 2, homes
                )
                for home, references in zip(homes, shards, strict=True):
                    assert [holders(reference) for reference in references] == [[home]] * len(references)

        kept = [cluster.encode(given(), 2, transpose=True) for given in sources]
        with setting(tempfile, "tempdir", "absent"):  # so the driver's object store keeps the way back
            kept.append(cluster.encode(matrix, 2, transpose=True))
        changed = cluster.encode(["changed.npy"], 2)
        np.save("changed.npy", -matrix)
        Path("top.npy").touch()  # only the content counts
        gc.collect()
        nodes.kill(homes[0])
        eventually(lambda: all(w.state == "up" and w.node_id != homes[0] for w in cluster.workers))
        for A in kept:
            assert_allclose(A @ np.ones(200), matrix.sum(axis=1), atol=1e-9)
            assert_allclose(np.ones(600) @ A, matrix.sum(axis=0), atol=1e-9)
        with pytest.raises(ce.CodedExecError) as raised:
            changed @ np.ones(200)
        print("refused:", raised.value)

        assert list(Path().glob("*.shard"))
        for A in kept:
            A.close()
        eventually(lambda: not list(Path().glob("*.shard")))


if __name__ == "__main__":
    lose_a_node(globals()["nodes"])
