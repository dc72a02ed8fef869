"""Finds the file behind an array."""

import mmap

import numpy as np


def mapped_file(array: np.ndarray) -> np.memmap | None:
    """The memory map of which this array is a view, if its writes reach a file that other processes can open."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_map = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    return array if is_map and isinstance(array, np.memmap) and array.filename and array.mode != "c" else None
