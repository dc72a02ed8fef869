"""Figures as plain text and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any


def seconds(value: float) -> str:
    if value == math.inf:
        return "infinite"
    return f"{value * 1e3:.3g} ms" if 0 < value < 0.9995 else f"{float(f'{value:.3g}'):,g} s"


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Aligned columns under the rows' keys. A first column of words is set left, and all else right."""
    cells = [[name.replace("_", " ") for name in rows[0]]]
    cells += [[f"{v:.5g}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first = str.ljust if isinstance(next(iter(rows[0].values())), str) else str.rjust
    return "\n".join(
        "  ".join([first(line[0], widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in cells
    )


def json_text(data: Any) -> str:
    """Strict JSON, which has no infinity. It is written as "inf", which float() reads."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return "inf" if value == math.inf else value

    return json.dumps(strict(data), indent=2, allow_nan=False)
