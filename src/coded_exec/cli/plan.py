"""`coded-exec plan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import JsonOption, parse_ks


def plan(
    trace: Annotated[Path, Argument(help="A table or list of task durations, or a coded-exec log.")],
    workers: Annotated[int | None, Option(help="The number of workers, n. [default: the log's]")] = None,
    scaling: Annotated[
        str | None,
        Option(help="server, data or additive. [default: found from two task sizes, or else each is shown]"),
    ] = None,
    quantile: Annotated[
        float | None, Option(help="Minimise this quantile, such as 0.99, in place of the mean.")
    ] = None,
    arrival_rate: Annotated[
        float | None, Option(help="Jobs a second. Counts their wait in the queue too.")
    ] = None,
    max_storage: Annotated[
        float | None, Option(help="A cap on n/k, the storage as a multiple of the matrix's size.")
    ] = None,
    max_busy: Annotated[
        float | None, Option(help="A cap on the workers' busy time, as a multiple of splitting's.")
    ] = None,
    tolerate: Annotated[int, Option(help="The number of failed workers to survive.")] = 0,
    strategies: Annotated[
        str | None,
        Option(
            help="Some of mds,hedged,backups,chunks,adaptive; or sum; or map, for work that cannot be cut or coded. "
            "[default: the first three, and any that the log used]"
        ),
    ] = None,
    ks: Annotated[str | None, Option("--k", help="Choose only among these, such as 6,9,12.")] = None,
    overhead: Annotated[float, Option(help="Seconds added to every job.")] = 0.0,
    column: Annotated[str | None, Option(help="The name or position of a trace's column of times.")] = None,
    name: Annotated[str | None, Option(help="The matrix, sum or function, in a log of several.")] = None,
    last: Annotated[
        int | None,
        Option(help="Plan from only this many of the latest jobs, or of a trace's last rows."),
    ] = None,
    seed: Annotated[int, Option(help="The seed of the gain's bootstrap interval.")] = 0,
    plot: Annotated[Path | None, Option(help="Draw the fits and the choice to this PNG, SVG or PDF.")] = None,
    details: Annotated[bool, Option("--details", help="Also print the runners-up and the fits.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Choose the redundancy that suits measured task times, without starting Ray."""
    from ..planning import planner
    from ..planning.formatting import json_text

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
        ks=None if ks is None else parse_ks(ks, planner.MAX_WORKERS if workers is None else workers),
        overhead=overhead,
        seed=seed,
        column=column,
        name=name,
        last=last,
    )
    print(json_text(chosen.as_dict()) if as_json else chosen.details if details else chosen)
    if plot is not None:
        from ..report.plan_plot import figure

        figure(chosen._summary()).savefig(plot, dpi=130)
