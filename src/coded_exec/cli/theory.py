"""`coded-exec theory`."""

from typing import Annotated, Any

import typer

from . import options

Json = Annotated[bool, typer.Option("--json", help='Print JSON. Infinity is the string "inf".')]


def theory(
    delay: options.Delay = "exp:mean=1",
    workers: options.Workers = 12,
    ks: options.Ks = None,
    scaling: options.Scaling = "server",
    delta: options.Delta = 0.0,
    code: Annotated[
        str | None, typer.Option(help="repetition, or the name of an MDS code. [default: any MDS code]")
    ] = None,
    chunks: Annotated[int, typer.Option(help="The pieces in which each task comes back.")] = 1,
    after: Annotated[float, typer.Option(help="Start the redundant tasks only after this time.")] = 0.0,
    arrival_rate: Annotated[
        float | None, typer.Option(help="Jobs per unit of time. Adds the figures of their queue.")
    ] = None,
    work: Annotated[
        float | None,
        typer.Option(help="A job's mean work. Compares queues without backups and with them, in place of k."),
    ] = None,
    backup_after: Annotated[
        list[float] | None,
        typer.Option(help="With --work: also delay the copies by this many mean subtask times. May repeat."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the mean, p99 and cost of each k, or the figures of a queue, without starting Ray."""
    from dataclasses import asdict

    from ..models.service import ServiceModel
    from ..planning.formatting import json_text, table
    from ..scheduling.policies import After
    from ..theory.jobs import job_time

    model = ServiceModel(options.parse_delay(delay or ""), scaling.lower(), delta)
    if work is not None:
        if ks or code or delta or after or chunks != 1 or model.scaling != "server":
            raise ValueError(
                "--work sets the task times itself, so it takes none of --k, --scaling, --delta, "
                "--code, --chunks and --after. To delay the copies, give --backup-after."
            )
        rows = _backups(model, workers, work, arrival_rate or 0.0, backup_after or [])
        result = {"distribution": model.distribution.describe(), "workers": workers, "rows": rows}
        print(json_text(result) if as_json else table(rows))
        return
    if backup_after:
        raise ValueError("--backup-after needs --work. To delay a code's redundant tasks, give --after.")
    rows = []
    for k in options.parse_ks(ks, workers):
        job = job_time(model, workers, k, code, After(after), chunks)
        rows.append(
            {"k": k, "mean": job.mean, "p99": job.quantile(0.99), "busy": job.busy, "storage": workers / k}
        )
        if arrival_rate is not None:
            queue = asdict(job.queue(arrival_rate))
            rows[-1] |= {name: queue[name] for name in ("second_moment", "throughput", "mean_response")}
    aim = "mean" if arrival_rate is None else "mean_response"
    best = min(rows, key=lambda row: (float(f"{row[aim]:.11g}"), -row["k"]))
    best_k = best["k"] if best[aim] < float("inf") else None
    if as_json:
        print(json_text({"model": model.describe(), "workers": workers, "rows": rows, "best_k": best_k}))
    else:
        name = aim.replace("_", " ")
        verdict = (
            f"Best of these by the {name}: k = {best_k}." if best_k else f"The {name} is infinite at each k."
        )
        print(f"{table(rows)}\n\n{verdict} Busy is the workers' total time on one job.")


def _backups(model: Any, workers: int, work: float, rate: float, delays: list[float]) -> list[dict[str, Any]]:
    from dataclasses import asdict

    from ..theory.backups import backup_queue

    names = {None: "none (Model N)", 0: "at once (Model B)"} | {
        xi: f"after {xi:g} means" for xi in delays if xi
    }
    return [
        {"backups": name} | asdict(backup_queue(model.distribution, workers, work, rate, xi))
        for xi, name in names.items()
    ]
