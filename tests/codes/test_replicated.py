"""Where the copies of a sum's parts go."""

import random

import pytest

from coded_exec.codes.replicated import ReplicatedParts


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
        assert code.held == placed_by_the_rule(code)
        workers = luck.sample(range(n), luck.randint(0, n))
        parts = {part for worker in workers for part in code.held[worker]}
        assert code.decodable_by(workers) == (len(parts) == code.parts)
