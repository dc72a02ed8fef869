"""Checks the user's `code=`, `k`, `chunks=` and `tolerate=`, and makes the `Code` that they describe."""

import importlib
import pkgutil

from ..errors import checked_int
from . import kinds
from .code import Code
from .linear import Linear, LinearCode
from .striped import StripedCode, striped_codes

__all__ = ["LinearCode", "adaptive_code", "default_tolerate", "kind_of", "layout"]

NAMES = tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(kinds.__path__))
MAX_CHUNKS = 64  # The most pieces that `chunks=` may cut a shard into.


def kind_of(code: object) -> type[Code]:
    """The class of the code with this name, where None is the default."""
    if code is not None and not (isinstance(code, str) and code in NAMES):
        error = ValueError if isinstance(code, str) else TypeError
        raise error(f"code must be one of {', '.join(NAMES)} or a LinearCode, not {code!r}")
    return importlib.import_module(f"{kinds.__name__}.{(code or 'gaussian').replace('-', '_')}").CODE


def layout(code: object, n: int, k: int, chunks: int = 1) -> Code:
    """The code for n workers and a given k. `code` is a name, a `LinearCode`, or None for the default MDS code."""
    n = checked_int("the number of workers", n)
    k = checked_int("k", k, 1, n)
    chunks = checked_int("chunks", chunks, 1, MAX_CHUNKS)
    if isinstance(code, LinearCode) and (code.n, code.k) != (n, k):
        raise ValueError(
            f"a {code.n} × {code.k} generator needs {code.n} workers and k={code.k}, not {n} and {k}"
        )
    chosen = Linear(n, k, chunks, given=code) if isinstance(code, LinearCode) else kind_of(code)(n, k, chunks)
    if chunks > 1 and not chosen.chunkable:
        raise ValueError(
            f"chunks need a code in which any piece can stand in for any other, and the {chosen.name} code is "
            "not one. Use gaussian or reed-solomon, or leave chunks at 1."
        )
    return chosen


def default_tolerate(n: int, fullest_host: int = 0) -> int:
    """How many lost workers to bear by default: a quarter of them, rounded up, but never all.

    It is raised to the number on the fullest host, provided that the shards then take at most twice the matrix.
    """
    return max(min(-(-n // 4), n - 1), fullest_host if 2 * fullest_host <= n else 0)


def adaptive_code(code: object, n: int, tolerate: int, chunks: int = 1, backup: object = None) -> StripedCode:
    """The code for no k, as a large dense matrix would get it. `encoding.scheme` later fits it to the real matrix.

    `chunks` and `backup` are taken only in order to refuse them.
    """
    for given, what in [
        (chunks != 1, "chunks="),
        (backup is not None, "backup="),
        (isinstance(code, LinearCode), "a LinearCode"),
    ]:
        if given:
            raise ValueError(f"{what} needs a k. With no k, the pieces and their start are chosen for you.")
    n = checked_int("the number of workers", n)
    return striped_codes(kind_of(code), n, checked_int("tolerate", tolerate, 0, n - 1))[0]
