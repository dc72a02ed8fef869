"""`coded-exec plan`."""

from pathlib import Path
from typing import Annotated

import typer

from . import options
from .theory import Json


def plan(
    trace: Annotated[Path, typer.Argument(help="A table or list of task durations, or a coded-exec log.")],
    workers: Annotated[
        int | None, typer.Option(help="The number of workers, n. [default: the log's]")
    ] = None,
    scaling: Annotated[
        str | None,
        typer.Option(
            help="server, data or additive. [default: found from two task sizes, or else each is shown]"
        ),
    ] = None,
    quantile: Annotated[
        float | None, typer.Option(help="Minimise this quantile, such as 0.99, in place of the mean.")
    ] = None,
    arrival_rate: Annotated[
        float | None, typer.Option(help="Jobs a second. Counts their wait in the queue too.")
    ] = None,
    max_storage: Annotated[
        float | None, typer.Option(help="A cap on n/k, the storage as a multiple of the matrix's size.")
    ] = None,
    max_busy: Annotated[
        float | None, typer.Option(help="A cap on the workers' busy time, as a multiple of splitting's.")
    ] = None,
    tolerate: Annotated[int, typer.Option(help="The number of failed workers to survive.")] = 0,
    strategies: Annotated[
        str | None,
        typer.Option(
            help="Some of mds,hedged,backups,chunks,adaptive; or sum; or map, for work that cannot be cut or coded. "
            "[default: the first three, and any that the log used]"
        ),
    ] = None,
    ks: Annotated[str | None, typer.Option("--k", help="Choose only among these, such as 6,9,12.")] = None,
    overhead: Annotated[float, typer.Option(help="Seconds added to every job.")] = 0.0,
    column: Annotated[
        str | None, typer.Option(help="The name or position of a trace's column of times.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The matrix, sum or function, in a log of several.")
    ] = None,
    last: Annotated[
        int | None,
        typer.Option(help="Plan from only this many of the latest jobs, or of a trace's last rows."),
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the gain's bootstrap interval.")] = 0,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the fits and the choice to this PNG, SVG or PDF.")
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Also print the runners-up and the fits.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Choose the redundancy that suits measured task times, without starting Ray."""
    from ..planning import planner
    from ..planning.formatting import json_text
    from ..planning.plan_text import as_text

    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf, not {plot.name!r}")
    chosen = planner.plan(
        trace,
        workers,
        scaling=scaling and scaling.lower(),
        quantile=quantile,
        arrival_rate=arrival_rate,
        max_storage=max_storage,
        max_busy=max_busy,
        tolerate=tolerate,
        strategies=None if strategies is None else strategies.lower().replace(",", " ").split(),
        ks=None if ks is None else options.parse_ks(ks, planner.MAX_WORKERS if workers is None else workers),
        overhead=overhead,
        seed=seed,
        column=column,
        name=name,
        last=last,
    ).as_dict()
    print(json_text(chosen) if as_json else as_text(chosen, details))
    if plot is not None:
        from ..report.plan_plot import figure

        figure(chosen).savefig(plot, dpi=130)
