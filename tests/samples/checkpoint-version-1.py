"""With `math.sqrt` of 4, 4 and 9.0, these are the calls whose results checkpoint-version-1.db holds."""

import numpy as np

PREFIX = "a "
ITEMS = ["text", {"b", "a"}, {"key": (1, 2.5)}, np.arange(3, dtype="<i4"), [None, b"bytes"]]


def describe(item):
    return {"kind": PREFIX + type(item).__name__, "length": len(item)}
