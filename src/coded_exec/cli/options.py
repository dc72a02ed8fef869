"""Options that several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from ..models.distributions import Distribution

DELAYS = "exp:mean=5, pareto:minimum=1,alpha=2, bimodal:slow=10,probability=0.2 or weibull:scale=1,shape=0.5"

WorkersOption = Annotated[int, Option(help="The number of workers, n.")]
KsOption = Annotated[
    str | None, Option("--k", help="Values of k, such as 1,2,6. [default: the divisors of n]")
]
DelayOption = Annotated[str | None, Option(help=f"The random part of a task's time: {DELAYS}.")]
JsonOption = Annotated[bool, Option("--json", help='Print JSON. Infinity is the string "inf".')]


def parse_ks(text: str | None, workers: int) -> list[int]:
    """The values of `--k`, which by default are the divisors of the number of workers."""
    from ..errors import checked_int

    checked_int("--workers", workers, 1, 1_000_000)
    if text is None:
        return [k for k in range(1, workers + 1) if workers % k == 0]
    try:
        ks = [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(
            f"--k takes whole numbers with commas between them, such as 1,2,6, not {text!r}"
        ) from None
    return [checked_int("--k", k, 1, workers) for k in dict.fromkeys(ks)]


def parse_delay(text: str) -> "Distribution":
    """The distribution that `--delay` names, such as "pareto:minimum=1,alpha=2"."""
    from dataclasses import MISSING, fields

    from ..models.distributions import BiModal, Exponential, Pareto, Weibull

    kinds = {kind.name: kind for kind in (Exponential, Pareto, BiModal, Weibull)} | {"exp": Exponential}
    name, _, rest = text.lower().replace(" ", "").partition(":")
    try:
        kind = kinds[name]
        values = {key: float(value) for key, value in (pair.split("=") for pair in rest.split(","))}
    except (KeyError, ValueError):
        raise ValueError(f"cannot read --delay {text!r}. Write it as {DELAYS}.") from None
    known = [field.name for field in fields(kind)]
    if not {field.name for field in fields(kind) if field.default is MISSING} <= set(values) <= set(known):
        raise ValueError(f"--delay {name} takes {', '.join(known)}, but was given {', '.join(values)}")
    return kind(**values)
