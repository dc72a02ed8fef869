"""Figures as plain text and as JSON."""

import json
import math
from collections.abc import Iterable, Mapping


def seconds(value: float) -> str:
    """A time to three digits with its unit, such as "82 ms" or "2.59 s"."""
    if value == math.inf:
        return "infinite"
    return f"{value * 1e3:.3g} ms" if 0 < value < 0.9995 else f"{float(f'{value:.3g}'):,g} s"


def table(rows: Iterable[Mapping[str, object]]) -> str:
    """Aligned columns under the rows' keys. A first column of words is set left, and all else right."""
    if not (rows := list(rows)):
        return ""
    cells = [[name.replace("_", " ") for name in rows[0]]]
    cells += [[f"{v:.5g}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first = str.ljust if isinstance(next(iter(rows[0].values())), str) else str.rjust
    lines = ([first(line[0], widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def json_text(data: object) -> str:
    """Strict JSON, which has no infinity. It is written as "inf", which float() reads."""

    def strict(value: object) -> object:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return "inf" if value == math.inf else value

    return json.dumps(strict(data), indent=2, allow_nan=False)
