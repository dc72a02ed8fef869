"""What an entry of figures.toml has, whatever its kind."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from harness.lab import Lab
from harness.results import Result
from harness.trials import Point

import coded_exec as ce

Parameters = dict[str, str | float]
FAMILIES = {"exponential": ce.Exponential, "pareto": ce.Pareto, "bimodal": ce.BiModal, "weibull": ce.Weibull}
SYMBOLS = {"delta": "Δ", "mean": "W", "alpha": "α", "minimum": "λ", "slow": "B", "probability": "ε"}


class Kind(msgspec.Struct, tag_field="kind", tag=str.lower, forbid_unknown_fields=True, kw_only=True):
    name: str
    title: str

    def groups(self) -> Iterable[Sequence[Point]]:
        """The points to measure under injection. Those of one group are compared with each other."""
        return []

    def measure(self, lab: Lab, address: str | None) -> None:
        """Runs jobs of any other sort."""

    def result(self, lab: Lab) -> Result:
        raise NotImplementedError


def model_of(parameters: Mapping[str, Any]) -> ce.ServiceModel:
    rest = {key: value for key, value in parameters.items() if key != "label"}
    family, scaling, delta = rest.pop("law", None), rest.pop("scaling", "server"), rest.pop("delta", 0)
    if family not in FAMILIES:
        raise ValueError(f"law must be one of {', '.join(FAMILIES)}, not {family!r}")
    return ce.ServiceModel(FAMILIES[family](**rest), scaling, delta)


def label(parameters: Parameters) -> str:
    if "label" in parameters:
        return str(parameters["label"])
    return ", ".join(
        value if isinstance(value, str) else f"{SYMBOLS.get(key, key)} = {value:g}"
        for key, value in parameters.items()
    )


def describe(parameters: Parameters) -> str:
    return label(parameters | {"scaling": f"{parameters.get('scaling', 'server')} scaling"})


def divisors(n: int) -> list[int]:
    return [k for k in range(1, n + 1) if n % k == 0]
