"""Values that are easily changed on their way between processes, and a strict way to compare any two."""

import collections
import datetime
import decimal
import enum
import fractions
import warnings

import numpy as np
import pandas as pd
from scipy import sparse


def _local_values():
    """Their classes are defined in a function, so they travel by value, as those of a main script do."""

    class Metres(float):
        pass

    class Tagged(np.ndarray):
        def __array_finalize__(self, other):
            self.tag = getattr(other, "tag", None)

    class Row(list):
        pass

    tagged = np.arange(4.0).view(Tagged)
    tagged.tag = "volts"
    return [
        enum.IntEnum("Level", "LOW HIGH").HIGH,
        enum.StrEnum("Mode", "fast").fast,
        enum.Flag("Access", "READ WRITE")(3),
        collections.namedtuple("Point", "x y")(1, np.ones(2)),
        Metres(2.5),
        Row([1, 2]),
        tagged,
    ]


with warnings.catch_warnings():
    warnings.simplefilter("ignore", PendingDeprecationWarning)
    _MATRIX = np.asmatrix(np.eye(2))

ODD = [
    *_local_values(),
    np.str_(""),
    np.bytes_(b""),
    np.array(["", ""]),
    np.ndarray(2, "U0"),
    "lone \udce9 surrogate",
    np.datetime64("2024-01-02"),
    np.timedelta64(3, "s"),
    np.array([(1, 2.0)], dtype="i4,f8"),
    np.array([1, "a", None], dtype=object),
    np.array(["ab", ""], dtype=np.dtypes.StringDType()),
    np.ma.masked_array([1.0, 2.0], [True, False], fill_value=-9, hard_mask=True),
    np.ma.masked_array(np.eye(2)),
    _MATRIX,
    *[
        sparse.csr_array(np.eye(3)).asformat(name)
        for name in ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")
    ],
    sparse.csr_matrix(np.eye(2)),
    pd.Series([1, 2], ["b", "a"], name="n"),
    pd.DataFrame({"x": [1.5, np.nan], "kind": pd.Categorical(["u", "v"]), "text": ["", "é"]}),
    collections.Counter("aab"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1], 3),
    {1, 2},
    bytearray(b"ab"),
    range(3),
    decimal.Decimal("1.10"),
    fractions.Fraction(1, 3),
    datetime.date(2024, 1, 2),
]


def spelled(value):
    """Plain data that is equal for two values only if their types and contents are."""
    kind = type(value).__name__
    if isinstance(value, np.ma.MaskedArray):
        return (
            kind,
            spelled(value.data),
            spelled(np.ma.getmask(value)),
            repr(value.fill_value),
            value.hardmask,
        )
    if isinstance(value, np.ndarray | np.generic):
        content = spelled(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return kind, str(value.dtype), value.shape, content, getattr(value, "tag", None)
    if sparse.issparse(value):
        return kind, spelled(value.toarray())
    if isinstance(value, pd.Series | pd.DataFrame):
        return kind, str(value.dtypes), value.to_csv(), value.index.name
    if isinstance(value, dict):
        return kind, [(spelled(key), spelled(entry)) for key, entry in value.items()]
    if isinstance(value, tuple | list):
        return kind, list(map(spelled, value))
    return kind, repr(value)
