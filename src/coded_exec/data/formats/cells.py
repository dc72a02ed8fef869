"""Turns a table's cells into numbers. A cell whose spelling could mean two things is refused."""

import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# Anything that is spelt like a number, with either decimal mark. It need not be a valid one.
NUMBER = re.compile(r"\(?[-+−]?[.,]?\d[-+\d.,eij]*\)?", re.IGNORECASE)
_GROUPED_BY_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_PLAINLY = "Write decimals with a point, and do not group thousands."


class BadCell(ValueError):
    """A cell that is not a number. The exception's arguments are the row, the column and the problem."""


def to_numbers(cells: NDArray, european: bool) -> NDArray:
    """Strings as int64, float64 or complex128: the first of those that holds them all as written.

    A `european` table is one that semicolons separate. In such a table, 1.234 may mean 1,234.
    """
    values = _convert(cells)
    if values is None:
        cells = _respell(cells)
        values = _convert(cells)
    elif european and values.dtype.kind == "f":
        pointed = [cell.strip() for cell in cells.flat if "." in cell]
        if 0 < len(pointed) < cells.size and all(map(_GROUPED_BY_POINTS.fullmatch, pointed)):
            doubt = "the point in {!r} may group thousands. Separate the columns with commas or tabs."
            _refuse(cells, lambda cell: doubt.format(cell) if "." in cell else None)
    if values is None:
        _refuse(cells, _problem)
        _refuse(cells, _overflow)
    assert values is not None
    return values


def _convert(cells: NDArray) -> NDArray | None:
    """The cells as finite numbers, as Python spells them, or None if any cell needs a closer look."""
    for kind in (np.int64, np.float64, np.complex128):
        try:
            values = cells.astype(kind)
        except ValueError:
            continue
        except OverflowError:
            if all(cell.strip().lstrip("+-").isdigit() for cell in cells.flat):
                return None  # As floats these integers would be rounded, and would pass for exact.
            continue
        if kind is np.complex128 and any(map(_in_brackets, cells.flat)):
            return None
        return values if np.isfinite(values).all() else None
    return None


def _respell(cells: NDArray) -> NDArray:
    """Rewrites typeset minus signs, MATLAB's imaginary unit, and commas whose meaning the whole table makes clear."""
    texts = [re.sub(r"(?<=\d)i$", "j", cell.strip().replace("−", "-")) for cell in cells.flat]
    commas, points = ([text for text in texts if mark in text and NUMBER.fullmatch(text)] for mark in ",.")
    both = not set(commas).isdisjoint(points)
    if all(map(_GROUPED_BY_COMMAS.fullmatch, commas)):
        marks = {",": ""} if both else {}
    elif not points or (both and all(map(_GROUPED_BY_POINTS.fullmatch, points))):
        marks = {",": ".", ".": ""}
    else:
        marks = {}
    table = {ord(mark): new for mark, new in marks.items()}
    texts = [text.translate(table) if NUMBER.fullmatch(text) else text for text in texts]
    return np.array(texts, dtype=object).reshape(cells.shape)


def _refuse(cells: NDArray, judge: Callable[[str], str | None]) -> None:
    """Raises `BadCell` for the first cell in which `judge` finds a problem."""
    for (row, column), cell in np.ndenumerate(cells):
        if problem := judge(cell):
            raise BadCell(row, column, problem)


def _in_brackets(cell: str) -> bool:
    """Whether a real number is in brackets. Python reads (2.5) as positive, but an accountant means −2.5."""
    return "(" in cell and "j" not in cell.lower()


def _problem(cell: str) -> str | None:
    shown = repr(cell[:40])
    if not cell:
        return "the cell is empty. Fill it in, or remove the row."
    if "," in cell and NUMBER.fullmatch(cell):
        return f"the comma in {shown} may be a decimal mark or may group thousands. {_PLAINLY}"
    try:
        value = complex(cell)
    except ValueError:
        return f"{shown} is not a number"
    if _in_brackets(cell):
        return f"{shown} is in brackets. If it is negative, write a minus sign."
    return None if np.isfinite(value) else f"{shown} is not a finite number"


def _overflow(cell: str) -> str | None:
    if cell.lstrip("+-").isdecimal() and -(2**63) <= int(cell) < 2**63:
        return None
    return f"{cell[:40]!r} does not fit a 64-bit integer. Write it with a point to have it rounded."
