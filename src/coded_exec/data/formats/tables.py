"""Reads text tables as people save them, with titles, headers, comments and any common separator.

The first rows decide the separator, the width, where the data begins and whether there is a header. Matrices,
vectors and traces are all read through here.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .cells import NUMBER, BadCell, to_numbers
from .text import read_text

# The largest table, in bytes of text and in cells. Each cell is a Python string until it is converted.
MAX_BYTES = 250 * 10**6
MAX_CELLS = 25 * 10**6
TOP = 100  # The rows in which the separator and the header are looked for.

Row = tuple[int, list[str]]  # A line's number, counted from 1, and its cells.

# What a number, even a damaged or missing one, looks like. A row of these is never skipped as a title.
VALUE = re.compile(r"[-+−.,($€£']*\d\S*|[-+]?(nan|inf|infinity|na|n/a|null|none|\?|-)|#\S+[!?a]", re.I)
# A comment begins with % or #, unless that is a spreadsheet's error value, such as #N/A or #DIV/0!.
COMMENT = re.compile(r"\s*(%|#(?!N/A|[A-Z/0]+[!?]))")


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    names: list[str] | None  # The columns' names, if there is a header.
    cells: NDArray  # Strings, as rows × columns.
    lines: list[int]  # The number of each row's line in the file, for errors.

    def error(self, row: int, column: int, problem: str) -> ValueError:
        name = repr(self.names[column]) if self.names and self.names[column] else column + 1
        return ValueError(f"{self.path}, line {self.lines[row]}, column {name}: {problem}")

    def labels(self, column: int) -> NDArray[np.str_]:
        return np.array([cell.strip()[:200] for cell in self.cells[:, column]])

    def numbers(self, columns: range) -> NDArray:
        """Those columns as int64, float64 or complex128: the first that holds every cell as written."""
        try:
            return to_numbers(self.cells[:, columns.start : columns.stop], european=self.separator == ";")
        except BadCell as bad:
            row, column, problem = bad.args
            raise self.error(row, columns[column], problem) from None

    @property
    def may_be_decimal_commas(self) -> bool:
        """Whether `1,5` on each line could as well be one column as two."""
        return (
            self.separator == ","
            and self.names is None
            and self.cells.shape[1] == 2
            and all(re.fullmatch(r"\s*[-+]?\d+,\d+(e[-+]?\d+)?\s*", ",".join(r), re.I) for r in self.cells)
        )


def read_table(path: Path) -> Table:
    lines = read_text(path, MAX_BYTES).split("\n")
    try:
        separator = _separator(lines)
        rows = _rows(lines, separator)
        top = list(islice(rows, TOP))
        width = _width(top)
        start = _first_data_row(top, width)
        if start == len(top):
            raise ValueError(f"{path} holds no numbers" + (f" in its first {TOP} rows" * (start == TOP)))
        names = _header(lines, top[:start], top[start][0], separator, width)
        if start and _has_row_labels(path, lines, top[start - 1], top[start:], separator, width, names):
            names = ["", *_trim(top[start - 1][1])]
        width = len(names) if names else width
        cells: list[str] = []
        numbers = []
        for number, row in chain(top[start:], rows):
            if len(row) != width:
                if len(row) < width or len(_trim(row)) > width:
                    raise ValueError(f"{path}, line {number}: {_ragged(row, width, separator)}")
                del row[width:]
            cells += row
            numbers.append(number)
            if len(cells) > MAX_CELLS:
                raise ValueError(f"{path} is over the limit of {MAX_CELLS:,} cells for a table")
    except csv.Error as error:
        raise ValueError(f"{path} is not a table, or has a quote that is never closed: {error}") from None
    grid = np.array(cells, dtype=object).reshape(-1, width)
    # A spreadsheet's table need not begin in its first column.
    margin = next((j for j in range(width) if (names and names[j]) or any(map(str.strip, grid[:, j]))), 0)
    return Table(path, separator, names and names[margin:], grid[:, margin:], numbers)


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    """The rows that are neither empty nor comments."""
    kept = ("" if ("#" in line or "%" in line) and COMMENT.match(line) else line for line in lines)
    if separator == " ":
        kept = (" ".join(line.split()) for line in kept)
    reader = csv.reader(kept, delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        # A line of just "" is how a table of one column shows a missing value.
        if row and (row[0].strip() or "".join(row).strip() or lines[reader.line_num - 1] == '""'):
            yield reader.line_num, row


def _separator(lines: list[str]) -> str:
    """The separator that cuts the most lines into numbers. The comma loses most ties, as it may be a decimal mark."""
    sample = list(islice((line for line in lines if line.strip() and not COMMENT.match(line)), TOP))

    def score(separator: str) -> int:
        rows = (next(csv.reader([line.strip(" ")[:2000]], delimiter=separator)) for line in sample)
        least = 1 if separator == " " else 2
        return sum(len(row) >= least and any(NUMBER.fullmatch(c.strip()) for c in row) for row in rows)

    return max("\t;|, ", key=score)


def _trim(row: list[str]) -> list[str]:
    """The row's cells, stripped, without the empty ones at its end."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _width(top: list[Row]) -> int:
    """The usual length of a row of data, not counting columns at the end that are always empty."""
    rows = [row for _, row in top if any(NUMBER.fullmatch(cell.strip()) for cell in row)]
    rows = [row for row in rows if NUMBER.fullmatch(row[0].strip())] or rows
    usual = Counter(map(len, rows)).most_common(1)
    return max((len(_trim(row)) for row in rows if len(row) == usual[0][0]), default=1)


def _first_data_row(top: list[Row], width: int) -> int:
    """Where titles and headers end: at the first row that opens with a value, or that has the shape of data.

    A row that opens with a word but fits the table is only a `candidate`, since a header below it makes it a
    title.
    """
    candidate, headed = None, False
    for index, (_, row) in enumerate(top):
        values = [bool(VALUE.fullmatch(cell)) for cell in _trim(row) if cell]
        filled = len(_trim(row))
        after = top[min(index + 1, len(top) - 1)][1][0].strip()
        if not values and after[:1].isalpha() and not VALUE.fullmatch(after):
            continue  # This is an empty row of one column, between a title and the header.
        if not values or values[0]:
            return index if candidate is None else candidate
        if not any(values) and filled >= width and index < 10:
            # It is a header, so a line above it, such as "Run,3", was a title.
            candidate, headed = (
                None,
                True,
            )
        elif candidate is None:
            fits = filled <= width <= len(row)
            if (any(values) and (fits or (headed and width == 1))) or (headed and fits):
                candidate = index
    return len(top) if candidate is None else candidate


def _names(row: list[str], separator: str, width: int) -> list[str]:
    """A row as columns' names. Where spaces separate them, a unit in brackets belongs to the name before it."""
    if separator != " ":
        return _trim(row)
    joined = " ".join(filter(None, _trim(row)))
    unnamed = [""] * (not row[0]) if row else []
    return [joined] if width == 1 else unnamed + re.findall(r"\S+(?: [(\[]\S+[)\]])?", joined)


def _has_row_labels(
    path: Path,
    lines: list[str],
    above: Row,
    data: list[Row],
    separator: str,
    width: int,
    names: list[str] | None,
) -> bool:
    """Whether the table is R's kind, with a label before each row and no name above the labels.

    A title above a table with no header can look just the same, so a doubtful case is refused.
    """
    (number, header), first = above, lines[data[0][0] - 1].strip()
    labels = [row[0].strip() for _, row in data]
    if width - 1 not in (len(header), len(_names(header, separator, width))) or number + 1 < data[0][0]:
        return False
    distinct = len(set(labels)) == len(labels)
    counted, worded = distinct and all(map(str.isdecimal, labels)), not any(map(VALUE.fullmatch, labels))
    if len(header) == width - 1 == len(_trim(header)):
        quoted = lines[number - 1].startswith('"') and first.startswith('"') and not first.endswith('"')
        if quoted and (counted or not any(map(NUMBER.fullmatch, labels))):
            return True
        if worded and distinct and separator != " " and names is None and len(header) > 1:
            return True
    elif separator != " ":
        return False
    sentence = len(header) == 1 and " " in header[0].strip()
    if counted and not sentence and names != _names(header, separator, width):
        raise ValueError(
            f"{path}, line {number}: this line has one name fewer than the rows have cells, so the first column "
            f'may be row labels. If it is, put an empty name, "", before the others. If the line is a title, '
            "start it with #."
        )
    return False


def _header(lines: list[str], above: list[Row], first: int, separator: str, width: int) -> list[str] | None:
    """The names in the last row above the data that names every column. It may be a comment, as NumPy writes it."""
    comments = [line.lstrip("#% ") for line in lines[: first - 1] if COMMENT.match(line)][-1:]
    candidates = [next(csv.reader([line], delimiter=separator), []) for line in comments]
    for row in reversed(candidates + [row for _, row in above]):
        names = _names(row, separator, width)
        # A header may be longer than the data, whose last columns are then empty.
        if len(names) == width or width < len(names) <= lines[first - 1].count(separator.strip() or "\n") + 1:
            return names
    # Too few names above whole numbers: decimal commas may have split the cells, so the rows must fit them.
    if above and separator == "," and "." not in lines[first - 1]:
        names = _trim(above[-1][1])
        if len(names) < width <= 2 * len(names) and not re.search(r"\w,? \w", lines[above[-1][0] - 1]):
            return names
    return None


def _ragged(row: list[str], width: int, separator: str) -> str:
    """What to say of a row that has the wrong number of cells."""
    cause = "A cell is missing, or the file is cut short."
    if len(row) > width:
        cause = "Remove the extra cells."
    if separator == ",":
        cause += " If commas are decimal marks, write points instead."
    return f"this row has {len(row)} cell{'s' * (len(row) > 1)} where the table has {width}. {cause}"
