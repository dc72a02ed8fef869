"""Which rows of each part a step takes, and how they become a batch. All of it depends only on (seed, step, part)."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from ..buffers import Array
from ..sums.current_part import PartInfo, this_part

Collate = Callable[[list[Any]], Any]


def rows_taken(sizes: Sequence[int], count: int) -> list[int]:
    """How many rows each part has given once an epoch has used `count` in all.

    Row j of a part of n rows is due when a share (j + ½) / n of the epoch has passed, and ties go to the earlier part.
    So each part gives rows in proportion to its size, and every step but an epoch's last has exactly the batch size.
    """
    total = sum(sizes)
    taken = [(2 * size * count + total) // (2 * total) for size in sizes]
    # Rounding each part leaves the sum a few rows off.
    while sum(taken) > count:
        _, latest = max((Fraction(2 * taken[p] - 1, size), p) for p, size in enumerate(sizes) if taken[p])
        taken[latest] -= 1
    while sum(taken) < count:
        _, soonest = min(
            (Fraction(2 * taken[p] + 1, size), p) for p, size in enumerate(sizes) if taken[p] < size
        )
        taken[soonest] += 1
    return taken


@functools.lru_cache(32)
def _order(index: int, rows: int, seed: int, epoch: int) -> Array:
    return PartInfo(index, None).rng(seed, "epoch", epoch).permutation(rows)


def shuffled_rows(rows: int, seed: int, epoch: int) -> Array:
    """The order in which this epoch takes the rows of the running part."""
    return _order(this_part().index, rows, seed, epoch)


def seed_generators(seed: int, step: int, device: object) -> None:
    """Seeds the generators that dropout and a dataset's augmentations draw from."""
    number = int(this_part().rng(seed, "step", step).integers(2**63))
    # Seeding every kind of device takes far longer than seeding the CPU alone.
    torch.default_generator.manual_seed(number) if device is None else torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number % 2**32)


def count_rows(part: Any) -> int:
    if isinstance(part, tuple | Mapping):
        counts = {count_rows(member) for member in (part.values() if isinstance(part, Mapping) else part)}
        if len(counts) != 1:
            raise ValueError(
                f"the members of a part must have the same number of rows, but have {sorted(counts)}"
            )
        return counts.pop()
    if not isinstance(part, torch.Tensor | np.ndarray | list | Dataset):
        raise TypeError(
            f"DataParallel needs parts that are tensors or arrays, alone or in a tuple or dict, or a Dataset, but this "
            f"is a {type(part).__name__}. Convert it first, as with data.transform(...)."
        )
    return len(part)  # type: ignore[arg-type]


def make_batch(part: Any, rows: Array, collate: Collate | None, device: Any) -> Any:
    """The batch is a copy, so `loss` may change it."""
    if isinstance(part, Dataset) and (fetch := getattr(part, "__getitems__", None)):
        batch = (collate or default_collate)(fetch(rows.tolist()))
    elif isinstance(part, Dataset) or collate:
        samples = [_each(part, itemgetter(row)) for row in rows.tolist()]
        batch = (collate or default_collate)(samples)
    else:
        batch = _each(part, lambda member: _take(member, rows))
    return batch if device is None else _moved(batch, device)


def _take(member: Any, rows: Array) -> object:
    if isinstance(member, list):
        return [member[row] for row in rows]
    if isinstance(member, torch.Tensor):
        return member[torch.from_numpy(rows)]
    return torch.from_numpy(member[rows]) if member.dtype.kind in "biufc" else member[rows]


def _moved(batch: Any, device: Any) -> Any:
    if hasattr(batch, "to"):  # a tensor, or a tokenizer's output
        return batch.to(device)
    if isinstance(batch, list):
        return [_moved(member, device) for member in batch]
    return (
        _each(batch, lambda member: _moved(member, device)) if isinstance(batch, tuple | Mapping) else batch
    )


def _each(value: Any, function: Callable[[Any], object]) -> Any:
    """The same tuples and dicts, with the function applied to what they hold."""
    if isinstance(value, Mapping):
        return {key: _each(member, function) for key, member in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_each(member, function) for member in value)
    return function(value)
