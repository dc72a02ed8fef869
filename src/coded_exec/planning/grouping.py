"""Sorting rows into groups, and figures for every group at once. A trace may have a million rows, so nothing loops."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..models.distributions import Floats

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def group_numbers(first: ArrayLike, *others: ArrayLike) -> Ints:
    """Numbers the distinct rows of these columns from 0, in sorted order. Only `first` may hold text."""
    numbers = np.unique(first, return_inverse=True)[1]
    for column in others:
        # Complex numbers sort as pairs, and far faster than the rows of a matrix.
        numbers = np.unique(numbers + 1j * np.asarray(column), return_inverse=True)[1]
    return numbers


def first_rows(*columns: ArrayLike) -> Ints:
    """The index of the first row of each group that `group_numbers` makes."""
    return np.unique(group_numbers(*columns), return_index=True)[1]


def group_quantiles(values: Floats, groups: Ints, count: int, p: float) -> Floats:
    """The p-quantile of each of `count` groups, or 0 for an empty one. Between two values it takes the lower."""
    counts = np.bincount(groups, minlength=count)
    at = np.cumsum(counts) - counts + (p * (counts - 1)).astype(int)
    return np.where(counts, np.append(values[np.lexsort((values, groups))], 0)[at], 0.0)


def rounded(values: Floats, digits: int) -> Floats:
    """The values to so many significant digits, so that times which differ only by rounding fall in one group."""
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.maximum(values, 1e-30))))
    # The nudge sends a half the same way whether it was read as 10.005 s or as 10005 ms.
    return np.round(values * scale * (1 + 1e-14)) / scale
