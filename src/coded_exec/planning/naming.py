"""What a setting on n workers is called: as data, in words, and as the line of Python that applies it."""

from dataclasses import astuple

from ..scheduling.policies import After, Immediately, Speculative
from .formatting import seconds
from .strategy import MAP, SUM, Setting


def described(setting: Setting, n: int) -> dict[str, object]:
    strategy, k, backup, chunks = setting
    return {
        "kind": strategy.kind,
        "strategy": strategy.label(n, k, backup),
        "k": k,
        "code": strategy.code,
        "backup": backup and backup.describe(),
        "chunks": chunks,
        "tolerate": n - k if strategy.takes_tolerate else None,
    }


def title(setting: Setting, n: int) -> str:
    """Such as "hedged coding, k = 9, after 2.5 s"."""
    strategy, k, backup, chunks = setting
    words = [strategy.label(n, k, backup)]
    if strategy is not MAP:
        words.append(f"tolerate = {n - k}" if strategy.takes_tolerate else f"k = {k}")
    if chunks > 1:
        words.append(f"chunks = {chunks}")
    if isinstance(backup, After):
        words.append(f"after {seconds(backup.seconds)}")
    elif isinstance(backup, Speculative):
        words.append(f"after {backup.multiplier:g}× the median")
    return ", ".join(words)


def python(setting: Setting, n: int) -> str:
    """Such as "cluster.encode(matrix, k=9, backup=ce.After(2.5))"."""
    strategy, k, backup, chunks = setting
    policy = backup and f"ce.{type(backup).__name__}({', '.join(f'{value:g}' for value in astuple(backup))})"
    if strategy is MAP:
        return f"cluster.map(function, items, backup={policy})"
    arguments = {
        "k": None if strategy.takes_tolerate else k,
        "tolerate": n - k if strategy.takes_tolerate else None,
        "code": strategy.code and f'"{strategy.code}"',
        "backup": None if backup == Immediately() else policy,
        "chunks": chunks if chunks > 1 else None,
    }
    given = ", ".join(f"{name}={value}" for name, value in arguments.items() if value is not None)
    return f"cluster.scatter(data, {given})" if strategy is SUM else f"cluster.encode(matrix, {given})"
