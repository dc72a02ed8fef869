"""`encode` with no k."""

import itertools

import galois
import numpy as np
import pytest
from scipy import sparse
from support import kill, on_both_transports, paused

import coded_exec as ce

RNG = np.random.default_rng(0)
M = RNG.standard_normal((150, 40))
FIELD = galois.GF(2**8)
KINDS = {
    "dense": (M, {}),
    "single": (M, {"dtype": np.float32}),
    "sparse": (sparse.csr_array(M * (abs(M) > 1)), {}),
    "integers": (RNG.integers(-(2**25), 2**25, M.shape), {"code": "reed-solomon"}),
    "field": (FIELD.Random(M.shape, seed=0), {}),
    "bits": (galois.GF2.Random(M.shape, seed=0), {}),
}


@pytest.mark.parametrize(("transport", "kind"), [*(("direct", kind) for kind in KINDS), ("ray", "single")])
def test_any_tolerated_workers_may_hang(small, kind):
    matrix, options = KINDS[kind]
    A = small.encode(matrix, tolerate=2, transpose=True, **options)
    dense = matrix.toarray() if kind == "sparse" else matrix
    for hung in itertools.combinations(range(4), 2):
        small.stragglers = ce.Stragglers.fixed(dict.fromkeys(hung, 999))
        for ours, plain, x in (A, dense, dense[0]), (A.T, dense.T, dense[:, 0]):
            result = ours.run(x)
            assert not set(result.record.used) & set(hung)
            if result.record.error_bound is None:
                assert np.array_equal(result.value, plain @ x)
            else:
                scale = np.linalg.norm(plain, axis=1) * np.linalg.norm(x)
                assert (abs(result.value - plain @ x) <= result.record.error_bound * scale).all()


def test_row_parts_with_their_transpose(small):
    A = small.encode([M[:7], M[7:100], M[100:]], transpose=True)
    small.stragglers = ce.Stragglers.fixed({1: 999})
    np.testing.assert_allclose(A.T @ (A @ M[0]), M.T @ (M @ M[0]), atol=1e-7)


@on_both_transports
def test_parity_is_computed_only_for_a_late_worker_and_the_records_carry_the_limit(small):
    A = small.encode(M)
    assert (A.k, A.code) == (3, "gaussian")
    small.stragglers = ce.Stragglers.fixed(dict.fromkeys(range(4), 0.2))
    late = ce.Stragglers.fixed({0: 0.04, 1: 0.04, 2: 0.04, 3: 999})
    quiet = [A.run(M[0]).record for _ in range(3)]
    assert all(
        record.limit == pytest.approx(0.15) and record.policy == {"name": "adaptive"} for record in quiet
    )
    assert min(sum(attempt.size for attempt in record.attempts) for record in quiet) == pytest.approx(4)
    small.stragglers = late
    records = [A.run(M[0]).record for _ in range(3)]
    assert [record.limit for record in records[::2]] == [r.elapsed for r in ce.simulate(late, 4, jobs=3)[::2]]
    assert records[2].limit == pytest.approx(0.04) and all(
        record.elapsed > record.limit for record in records[::2]
    )


def test_real_pauses_and_kills(small):
    A = small.encode(M)
    with paused(small, 1):
        np.testing.assert_allclose([A @ x for x in M[:5]], M[:5] @ M.T, atol=1e-7)
    kill(small, 2)
    np.testing.assert_allclose([A @ x for x in M[:5]], M[:5] @ M.T, atol=1e-7)


def test_a_plan_is_applied(small):
    records = ce.simulate(ce.ServiceModel(ce.Pareto(1, 1.2), "data", 1), 4, 4, 200)
    for strategy in "mds", "backups", "adaptive":
        plan = ce.plan(records, strategies=[strategy], tolerate=1)
        record = small.encode(M, plan=plan).run(M[0]).record
        assert (record.k, record.code == "repetition") == (plan.k, strategy == "backups")
        assert (record.policy["name"] == "adaptive") == (strategy == "adaptive")
    with pytest.raises(ValueError, match="a plan sets k"):
        small.encode(M, 2, plan=plan)
    with pytest.raises(ValueError, match="workers=4"):
        small.encode(M, plan=ce.plan(records, 6))


@pytest.mark.parametrize(
    "options", [{"chunks": 2}, {"backup": ce.After(1)}, {"probe": 1}, {"code": ce.LinearCode(np.eye(4))}]
)
def test_some_options_need_a_k(small, options):
    with pytest.raises(ValueError, match=r"needs a k|k='auto'"):
        small.encode(M, **options)
