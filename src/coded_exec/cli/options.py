"""Options that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ..models.distributions import Distribution

DELAYS = "exp:mean=5, pareto:minimum=1,alpha=2, bimodal:slow=10,probability=0.2 or weibull:scale=1,shape=0.5"

Workers = Annotated[int, typer.Option(help="The number of workers, n.")]
Ks = Annotated[
    str | None, typer.Option("--k", help="Values of k, such as 1,2,6. [default: the divisors of n]")
]
Delay = Annotated[str | None, typer.Option(help=f"The random part of a task's time: {DELAYS}.")]
Scaling = Annotated[
    str, typer.Option(help="How a task's time grows with its size: server, data or additive.")
]
Delta = Annotated[float, typer.Option(help="The fixed part of a task's time.")]


def parse_ks(text: str | None, workers: int) -> list[int]:
    from ..errors import whole

    whole("--workers", workers, 1, 1_000_000)
    if text is None:
        return [k for k in range(1, workers + 1) if workers % k == 0]
    try:
        ks = [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(
            f"--k takes whole numbers with commas between them, such as 1,2,6, not {text!r}"
        ) from None
    return [whole("--k", k, 1, workers) for k in dict.fromkeys(ks)]


def parse_delay(text: str) -> "Distribution":
    from dataclasses import MISSING, fields

    from ..models.distributions import BiModal, Exponential, Pareto, Weibull

    laws = {
        "exp": Exponential,
        "exponential": Exponential,
        "pareto": Pareto,
        "bimodal": BiModal,
        "weibull": Weibull,
    }
    name, _, rest = text.lower().replace(" ", "").partition(":")
    try:
        law = laws[name]
        values = {key: float(value) for key, value in (pair.split("=") for pair in rest.split(","))}
    except (KeyError, ValueError):
        raise ValueError(f"cannot read --delay {text!r}. Write it as {DELAYS}.") from None
    known = [field.name for field in fields(law)]
    if not {field.name for field in fields(law) if field.default is MISSING} <= set(values) <= set(known):
        raise ValueError(f"--delay {name} takes {', '.join(known)}, but was given {', '.join(values)}")
    return law(**values)
