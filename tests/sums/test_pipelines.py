"""`reduce`, `transform`, `parts=` and `this_part`, against plain loops."""

import functools
import itertools
import os
import threading
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from support import eventually, kill, on_both_transports, paused, script

import coded_exec as ce

RNG = np.random.default_rng(0)


def restart(cluster, *workers):
    pids = {cluster.workers[worker].pid for worker in workers}
    kill(cluster, *workers)
    eventually(lambda: all(worker.state == "up" and worker.pid not in pids for worker in cluster.workers))


def test_a_word_count_and_a_groupby(small):
    words = RNG.choice(["ant", "bee", "cat", "dog", "eel"], 300, p=[0.9, 0.07, 0.02, 0.005, 0.005])
    frame = pd.DataFrame(
        {"word": words, "count": RNG.integers(-9, 9, 300), "price": RNG.integers(9, size=300) / 4}
    )
    data = small.scatter(frame)
    for small.stragglers in None, ce.Stragglers.fixed({1: 999}):
        assert data.sum(lambda part: Counter(part["word"])) == Counter(words)
        pd.testing.assert_frame_equal(
            data.sum(lambda part: part.groupby("word").sum()), frame.groupby("word").sum()
        )


@on_both_transports
def test_reduce_keeps_the_parts_order_and_its_bits_whoever_answers(small):
    def extend(first, second):  # It changes both of its arguments.
        first["seen"] += second.pop("seen")
        first["product"] @= second["product"]
        return first

    matrices, buffer = RNG.standard_normal((14, 3, 3)), np.zeros((3, 3))

    def one(part):
        buffer[:] = part
        return {"seen": [ce.this_part().index], "product": buffer}

    data, found = small.scatter(list(matrices), tolerate=2), set()
    for hung in [(), *itertools.combinations(range(4), 2)]:
        small.stragglers = ce.Stragglers.fixed(dict.fromkeys(hung, 999))
        result = data.reduce(one, extend, timeout=30)
        assert result["seen"] == list(range(14))
        found.add(result["product"].tobytes())
    small.stragglers = ce.Stragglers(ce.ServiceModel(ce.Pareto(1, 1)), unit=0.004)
    found |= {data.submit(one, combine=extend).result().value["product"].tobytes() for _ in range(20)}
    assert len(found) == 1
    np.testing.assert_allclose(result["product"], functools.reduce(np.matmul, matrices))


@pytest.mark.parametrize("at", [5, 4], ids=["on a worker", "on the driver"])
def test_an_exception_in_combine_keeps_its_class(small, at):
    class Clash(Exception):
        pass

    def join(first, second):
        assert threading.current_thread().name != "coded-exec master"
        if second[0] == at:
            raise Clash(at)
        return first + second

    with pytest.raises(Clash) as caught:
        small.scatter(list(range(16)), tolerate=0).reduce(lambda part: [part], join)
    assert f"part {at}" in caught.value.__notes__[0]


def test_what_sum_cannot_add_points_to_reduce_and_map_and_reduce_have_timeouts(small):
    data = small.scatter([1, 2])
    with pytest.raises(TypeError, match=r"set. Use reduce"):
        data.sum(lambda part: {part})
    assert data.reduce(lambda part: {part}, set.union) == {1, 2}
    assert data.reduce(lambda part: None if part == 1 else part, lambda a, b: (a, b)) == (None, 2)
    small.stragglers = ce.Stragglers.fixed(dict.fromkeys(range(4), 999))
    for call in lambda: data.map(abs, timeout=0.1), lambda: data.reduce(abs, max, timeout=0.1):
        with pytest.raises(ce.JobTimeout):
            call()


def test_this_part(small):
    rows = np.arange(10)
    data = small.scatter(rows, parts=3, load=lambda part: (part, ce.this_part().rows))
    assert data.map(lambda part: (ce.this_part().index, rows[part[1]].tolist() == part[0].tolist())) == [
        (0, True),
        (1, True),
        (2, True),
    ]
    assert len(small.scatter(rows, parts=99)) == 10 and small.scatter([1]).map(
        lambda _: ce.this_part().rows
    ) == [None]
    keys = [(), (0,), (0, 0), (1,), ("1",), (-1,)]
    draws = data.map(lambda _: [ce.this_part().rng(*each).integers(2**62) for each in keys])
    assert len({draw for part in draws for draw in part}) == 18
    small.stragglers = ce.Stragglers.fixed({0: 999})
    assert data.map(lambda _: ce.this_part().rng(np.int8(1)).integers(2**62)) == [part[3] for part in draws]
    for call, error in [
        (ce.this_part, ce.CodedExecError),
        (lambda: small.scatter([1, 2], parts=3), ValueError),
        (lambda: small.scatter(rows, parts=0), ValueError),
    ]:
        with pytest.raises(error, match="part"):
            call()


def test_new_parts_are_the_same_on_every_holder_and_outlive_their_makers_and_their_source(small):
    old = small.scatter(np.arange(16), name="old")
    small.stragglers = ce.Stragglers(
        ce.ServiceModel(ce.Pareto(1, 1)), unit=0.02
    )  # so that some parts run twice
    new = old.transform(lambda part, size: (part, np.random.default_rng().random(size)), 20_000)
    small.stragglers = None
    old.close()
    expected = new.map(lambda part: (part[0].item(), part[1].sum()))
    assert [first for first, _ in expected] == list(range(16))
    restart(small, 0, 1, 2, 3)
    for late in range(4):
        small.stragglers = ce.Stragglers.fixed({late: 999})
        assert new.map(lambda part: (part[0].item(), part[1].sum())) == expected
    with pytest.raises(ValueError, match="read-only"):
        new.sum(lambda part: part[1].fill(0))


def test_a_transform_goes_round_a_worker_that_is_paused_before_or_dies_after_it_answers(small):
    data, doomed = small.scatter(list(range(8))), small.workers[0].pid
    with paused(small, 1):
        assert data.transform(lambda part: -part).map(abs) == list(range(8))

    def double(part):
        if os.getpid() == doomed:  # It dies as it is asked for what it has made.
            import coded_exec.sums.parts_kernel as kernel

            kernel.kept_parts = lambda *_: os._exit(1)
        return 2 * part

    eventually(lambda: len(data.run(abs).record.used) == 4)
    assert data.transform(double).map(abs) == list(range(0, 16, 2))
    eventually(lambda: small.workers[0].pid != doomed)


def test_small_parts_that_are_stored_together_stay_apart_and_in_order(small):
    parts = [np.full(3000 if number % 5000 == 7 else 1, number) for number in range(13_000)]
    data = small.scatter(parts)
    restart(small, 1)
    found = data.map(lambda part: (ce.this_part().index, int(part[0]), len(part)))
    assert found == [(number, number, len(part)) for number, part in enumerate(parts)]


def test_a_pipeline_of_ones_own_classes(small):
    names = script(
        "SCALE = 2\nclass Row:\n    def __init__(self, x): self.x = x\n    def scaled(self): return SCALE * self.x"
    )
    rows = small.scatter([1, 2, 3]).transform(names["Row"]).transform(lambda row: [row, row])
    names["SCALE"] = 10
    assert rows.sum(lambda pair: pair[0].scaled()) == 60
    assert type(rows.map(lambda pair: pair[1])[0]) is names["Row"]
    with pytest.raises(TypeError, match=r"new part . cannot be pickled.*load="):
        rows.transform(lambda pair: threading.Lock())
    with pytest.raises(ZeroDivisionError):
        rows.transform(lambda pair: 1 / 0)


def test_a_restarted_worker_has_imported_what_functions_need_before_it_serves(small):
    import colorsys

    data = small.scatter(list(range(4)), tolerate=0)
    data.map(lambda part: colorsys.__name__)
    restart(small, 0)
    assert data.map(lambda part: "colorsys" in __import__("sys").modules)[0]


def test_new_parts_survive_the_loss_of_each_node_that_has_held_them(three_nodes, tmp_path):
    words = [line for line in three_nodes.run(__file__, tmp_path) if line.isalpha()]  # Ray prints too.
    assert words == ["same", "same", "named"]


if __name__ == "__main__":

    def lose(cluster, *lost):
        for node in lost:
            nodes.kill(node)  # noqa: F821
        eventually(lambda: all(w.state == "up" and w.node_id not in lost for w in cluster.workers), 120)

    with ce.Cluster(2) as cluster:
        new = cluster.scatter([1, 2, 3, 4]).transform(lambda part: np.random.default_rng().random(100_000))
        expected, homes = new.map(np.sum), [worker.node_id for worker in cluster.workers]
        assert len(set(homes)) == 2
        for home in homes:
            nodes.add(1)  # noqa: F821
            lose(cluster, home)
            eventually(lambda: len({w.node_id for w in cluster.workers if w.state == "up"}) == 2, 120)
            print("same" if new.map(np.sum) == expected else "different")
        nodes.add(1)  # noqa: F821
        lose(cluster, *(worker.node_id for worker in cluster.workers))
        with pytest.raises(ce.CodedExecError, match=r"every copy of part \d"):
            new.map(np.sum)
        print("named")
