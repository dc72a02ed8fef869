"""The kinds of figure, and the reader of figures.toml."""

import tomllib
from pathlib import Path

import msgspec
from harness.trials import Effort

from .contention import Contention
from .errata import Errata
from .growth import Growth
from .queues import Backups
from .regimes import Regimes
from .shapes import Tails, Variation
from .spot import Spot
from .strategies import Strategies
from .tradeoff import Tradeoff


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    full: Effort
    quick: Effort
    figure: list[
        Tradeoff | Growth | Regimes | Variation | Tails | Backups | Strategies | Contention | Spot | Errata
    ]


def read_settings(path: Path) -> Settings:
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        queue = data.pop("queue", {})
        for figure in data.get("figure", []):
            if figure.get("kind") in ("backups", "tails"):
                figure["queue"] = queue
        return msgspec.convert(data, Settings)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise ValueError(f"{path}: {error}") from None
