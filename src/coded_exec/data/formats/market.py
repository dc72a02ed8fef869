"""Matrix Market files. SciPy reads them, once they have been checked here.

Left to itself, SciPy reads `1,5` as 1, allocates whatever a header claims, and can crash the interpreter.
"""

import io
import re
from itertools import islice
from pathlib import Path

import numpy as np
from scipy import io as scipy_io
from scipy import sparse

from ..inputs import Matrix, canonical_csr
from .arrays import check_sides
from .text import read_text

MAX_BYTES = 2 * 10**9  # The most text in a file, after decompression.

# No group may be possessive: before Python 3.11.5, one that fails halfway keeps what it has matched.
_INDEX, _WHOLE = r"\d++", r"[-+]?+\d++"
_REAL = r"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eEdD][-+]?+\d++)?"
_EXPONENTS = bytes.maketrans(b"dD", b"ee")
# For each kind of value that a banner may name: the patterns of its numbers, and how errors describe them.
_FIELDS = {
    "pattern": ([], ""),
    "integer": ([_WHOLE], "a whole number"),
    "unsigned-integer": ([_INDEX], "a whole number"),
    "real": ([_REAL], "a finite number with a point for its decimals"),
    "double": ([_REAL], "a finite number with a point for its decimals"),
    "complex": ([_REAL, _REAL], "a real and an imaginary part with points for their decimals"),
}
# The banner and any comments. The groups are the layout, the field, the symmetry and the line of sizes.
_HEAD = re.compile(
    rf"\s*+%%?MatrixMarket[ \t]+matrix[ \t]+(coordinate|array)[ \t]+({'|'.join(_FIELDS)})[ \t]+"
    r"(general|symmetric|skew-symmetric|hermitian)[ \t]*\n(?>(?:\s*+%.*+)*)\s*+(.*+)",
    re.IGNORECASE,
)


def read_market(path: Path) -> Matrix:
    return parse_market(read_text(path, MAX_BYTES), path)


def parse_market(text: str, name: object) -> Matrix:
    try:
        return _parse(text)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"cannot read {name} as Matrix Market: {error}") from None


def _parse(text: str) -> Matrix:
    head = _HEAD.match(text)
    if not head:
        raise ValueError("line 1 must be a banner such as '%%MatrixMarket matrix coordinate real general'")
    layout, field, symmetry, sizes = (group.lower() for group in head.groups())
    dense, line = layout == "array", text.count("\n", 0, head.end()) + 1
    if len(sizes.split()) != (2 if dense else 3) or not re.fullmatch(r"[0-9 \t]+", sizes):
        wanted = "rows and columns" if dense else "rows, columns and entries"
        raise ValueError(f"line {line} must give the numbers of {wanted}, not {sizes[:60]!r}")
    rows, columns, *entries = map(int, sizes.split())
    check_sides((rows, columns))
    if symmetry != "general" and rows != columns:
        raise ValueError(f"a {symmetry} matrix must be square, but line {line} says {rows} × {columns}")
    if dense and field == "pattern":
        raise ValueError("a pattern matrix must be in coordinate format")

    body = re.sub(r"\n[ \t]*%.*", "\n", text[head.end() :])
    found = _count_entries(body, line, dense, field)
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    claimed = entries[0] if entries else rows * columns if symmetry == "general" else triangle
    if found != claimed:
        verdict = "it is truncated: " * (found < claimed)
        raise ValueError(f"{verdict}line {line} claims {claimed:,} entries, but {found:,} follow")

    # The empty comments keep the line numbers in SciPy's messages right. SciPy takes no plus signs, nor Fortran's
    # exponents, as in 1D0, so those are rewritten.
    banner = f"%%MatrixMarket matrix {layout} {field} {symmetry}\n" + "%\n" * (line - 2)
    clean = (banner + " ".join(sizes.split())).encode() + body.encode().translate(_EXPONENTS, b"+")
    read = scipy_io.mmread(io.BytesIO(clean), spmatrix=False)
    if fault := _fault(read, symmetry, claimed):
        entry, problem = fault
        found_at = next(islice(re.finditer(r"\S.*", body), entry, None))
        line += body.count("\n", 0, found_at.start())
        raise ValueError(f"line {line}, {found_at[0][:60]!r}, {problem}")
    if dense:
        return read
    matrix = canonical_csr(read).astype("int64" if field == "pattern" else read.dtype, copy=False)
    if symmetry != "general" and matrix.nnz < read.nnz:
        raise ValueError(f"it is {symmetry} but lists an entry twice. List one triangle, or call it general.")
    if not np.isfinite(matrix.data).all():
        raise ValueError("its repeated entries add up to more than double precision holds")
    return matrix


def _fault(read: np.ndarray | sparse.coo_array, symmetry: str, count: int) -> tuple[int, str] | None:
    """The first entry that is well formed but impossible: its place among the file's `count` entries, and why."""
    skew = symmetry == "skew-symmetric"
    if not isinstance(read, np.ndarray):  # SciPy puts the mirrored entries after the file's own.
        values, diagonal = read.data[:count], (read.row == read.col)[:count]
    elif symmetry == "general":
        values, diagonal = read.ravel("F"), False
    else:
        listed = ~np.tri(len(read), k=skew - 1, dtype=bool)
        values, diagonal = read.T[listed], np.eye(len(read), dtype=bool)[listed]
    faults = {"holds a number too large for double precision": ~np.isfinite(values)}
    if skew:
        faults["is on the diagonal, which is zero in a skew-symmetric matrix"] = diagonal & (values != 0)
        if values.dtype.kind in "iu":
            faults[f"has no negative in {values.dtype}"] = (values != 0) & ((values < 0) == (-values < 0))
    elif symmetry == "hermitian":
        faults["is on the diagonal, which is real in a Hermitian matrix"] = diagonal & (values.imag != 0)
    return min(((int(bad.argmax()), problem) for problem, bad in faults.items() if bad.any()), default=None)


def _count_entries(body: str, line: int, dense: bool, field: str) -> int:
    """The number of entries in `body`, which begins at the end of `line`. Each must be well formed."""
    value, meaning = _FIELDS[field]
    entry = r"[ \t]++".join(value if dense else [_INDEX, _INDEX, *value])
    if bad := re.search(rf"\n(?![ \t]*+(?:{entry}[ \t]*+)?$)(.*)", body, re.MULTILINE | re.ASCII):
        wanted = ", then ".join(filter(None, ["" if dense else "a row and a column", meaning]))
        line += body.count("\n", 0, bad.start(1))
        cut = ". The file may be truncated." * (not body[bad.end() :].strip())
        raise ValueError(f"line {line} must hold {wanted}, not {bad[1][:60]!r}{cut}")
    return body.count("\n") - len(re.findall(r"\n(?=[ \t]*+$)", body, re.MULTILINE))
