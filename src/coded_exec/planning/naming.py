"""What a setting is called: as data, in words, and as the line of Python that applies it."""

from dataclasses import asdict
from typing import Any

from ..scheduling.policies import Immediately
from .candidates import Option, Setting
from .formatting import seconds


def described(setting: Setting, workers: int) -> dict[str, Any]:
    family, k, backup, chunks = setting
    return {
        "kind": family if family in ("map", "sum") else "product",
        "strategy": _strategy(setting, workers),
        "k": k,
        "code": "repetition" if family == "backups" else None,
        "backup": backup and backup.describe(),
        "chunks": chunks,
        "tolerate": workers - k if family in ("adaptive", "sum") else None,
    }


def _strategy(setting: Setting, workers: int) -> str:
    family, k, backup, _ = setting
    if family in ("map", "backups"):
        return "no backups" if backup is None else "backups" if backup == Immediately() else "delayed backups"
    if family == "sum":
        return "no spare parts" if k == workers else "spare parts"
    if family == "mds":
        return "splitting" if k == workers else "replication" if k == 1 else "coding"
    names = {"hedged": "hedged coding", "chunks": "coding in chunks", "adaptive": "adaptive"}
    return names.get(family, "a code or policy of your own")


def title(option: dict[str, Any]) -> str:
    """Such as "hedged coding, k = 9, after 2.5 s"."""
    words, backup = [option["strategy"]], option["backup"] or {}
    if option["tolerate"] is not None:
        words.append(f"tolerate = {option['tolerate']}")
    elif option["kind"] == "product":
        words.append(f"k = {option['k']}")
    if option["chunks"] > 1:
        words.append(f"chunks = {option['chunks']}")
    if "seconds" in backup:
        words.append(f"after {seconds(backup['seconds'])}")
    elif "multiplier" in backup:
        words.append(f"after {backup['multiplier']:g}× the median")
    return ", ".join(words)


def python(option: Option) -> str:
    backup = "backup=None"
    if option.backup:
        values = ", ".join(f"{value:g}" for value in asdict(option.backup).values())
        backup = f"backup=ce.{type(option.backup).__name__}({values})"
    if option.family == "map":
        return f"cluster.map(function, items, {backup})"
    if option.tolerate is not None:
        call = "scatter(data" if option.family == "sum" else "encode(matrix"
        return f"cluster.{call}, tolerate={option.tolerate})"
    extras = ['code="repetition"'] * (option.family == "backups") + [backup] * option.delayed
    extras += [f"chunks={option.chunks}"] * (option.chunks > 1)
    return f"cluster.encode({', '.join(['matrix', f'k={option.k}', *extras])})"
