"""Where the copies of a sum's parts go."""

import random

import pytest
from virtual.world import check_holders

from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.scheduling.placement import Placement


def placed_by_the_rule(code):
    """The rule that `held` states, applied afresh for each copy."""
    held = [list(share) for share in code.shares]
    for owner, share in enumerate(code.shares):
        for part in share:
            for _ in range(code.n - code.k):
                hosts = [host for host, parts in zip(code.hosts, held, strict=True) if part in parts]
                *_, chosen = min(
                    (
                        hosts.count(code.hosts[w]),
                        len({*parts} & {*share}),
                        len(parts),
                        (w - owner) % code.n,
                        w,
                    )
                    for w, parts in enumerate(held)
                    if part not in parts
                )
                held[chosen].append(part)
    return held


@pytest.mark.parametrize("seed", range(4))
def test_copies_are_placed_by_the_stated_rule(seed):
    luck = random.Random(seed)
    for _ in range(50):
        n, names = luck.randint(1, 8), "abcd"[: luck.randint(1, 4)]
        hosts = tuple(luck.choices(names, k=n))
        code = ReplicatedParts(n, luck.randint(1, n), parts=luck.randint(1, 40), hosts=hosts)
        assert list(map(set, code.held)) == list(map(set, placed_by_the_rule(code)))
        workers = luck.sample(range(n), luck.randint(0, n))
        parts = {part for worker in workers for part in code.held[worker]}
        assert code.decodable_by(workers) == (len(parts) == code.parts)


@pytest.mark.parametrize("seed", range(4))
def test_after_any_changes_the_copies_are_apart_the_shares_even_and_the_bundles_the_same(seed):
    luck = random.Random(seed)
    for _ in range(20):
        tolerate, hosts = luck.randint(0, 3), luck.choices("abcd"[: luck.randint(1, 4)], k=10)
        code = first = ReplicatedParts(
            1, 1, parts=luck.randint(1, 60), hosts=("a",), bundles=luck.randint(1, 10)
        )
        for _ in range(6):
            hosts[luck.randrange(10)] = luck.choice(hosts)
            workers = tuple(sorted(luck.sample(range(10), luck.randint(1, 10))))
            placement = Placement(0, workers, tuple(hosts[worker] for worker in workers))
            code = code.moved_to(workers, placement.hosts, tolerate)
            check_holders(code, placement, tolerate)
            assert code.bundle_starts == first.bundle_starts
            assert max(code.own) <= 1.1 * -(-code.parts // code.n)


@pytest.mark.parametrize("n", [8, 16, 64])
@pytest.mark.parametrize("each_host", [1, 2, 99])
def test_a_worker_that_joins_moves_few_copies(n, each_host):
    hosts = tuple(str(worker // each_host) for worker in range(n + 1))
    before = ReplicatedParts(n, n - 1, parts=4 * n, hosts=hosts[:n])
    after = before.moved_to(range(n + 1), hosts, 1)
    moved = sum(len({*now} - {*was}) for now, was in zip(after.held, [*before.held, []], strict=True))
    assert after.own[n] >= 3 and moved <= 0.25 * 8 * n
    assert before.moved_to(range(n), hosts[:n], 1).own == before.own
