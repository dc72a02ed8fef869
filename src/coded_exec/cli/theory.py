"""`coded-exec theory`."""

from functools import partial
from typing import Annotated

from typer import Option

from .options import DelayOption, JsonOption, KsOption, WorkersOption, parse_delay, parse_ks


def theory(
    delay: DelayOption = "exp:mean=1",
    workers: WorkersOption = 12,
    ks: KsOption = None,
    scaling: Annotated[
        str, Option(help="How a task's time grows with its size: server, data or additive.")
    ] = "server",
    delta: Annotated[float, Option(help="The fixed part of a task's time.")] = 0.0,
    code: Annotated[
        str | None, Option(help="repetition, or the name of an MDS code. [default: any MDS code]")
    ] = None,
    chunks: Annotated[int, Option(help="The pieces in which each task comes back.")] = 1,
    after: Annotated[float, Option(help="Start the redundant tasks only after this time.")] = 0.0,
    arrival_rate: Annotated[
        float | None, Option(help="Jobs per unit of time. Adds the figures of their queue.")
    ] = None,
    work: Annotated[
        float | None,
        Option(help="A job's mean work. Compares queues without backups and with them, in place of k."),
    ] = None,
    backup_after: Annotated[
        list[float] | None,
        Option(help="With --work: also delay the copies by this many mean subtask times. May repeat."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the mean, p99 and cost of each k, or the figures of a queue, without starting Ray."""
    from dataclasses import asdict

    from ..models.service import ServiceModel
    from ..planning.formatting import json_text, table
    from ..scheduling.policies import After
    from ..theory.backups import backup_queue
    from ..theory.jobs import job_time

    model = ServiceModel(parse_delay(delay or ""), scaling.lower(), delta)
    if work is not None:
        if ks or code or delta or after or chunks != 1 or model.scaling != "server":
            raise ValueError(
                "--work sets the task times itself, so it takes none of --k, --scaling, --delta, "
                "--code, --chunks and --after. To delay the copies, give --backup-after."
            )
        names = {None: "none (Model N)", 0: "at once (Model B)"}
        delayed = {wait: f"after {wait:g} means" for wait in backup_after or [] if wait}
        queue_of = partial(backup_queue, model.distribution, workers, work, arrival_rate or 0.0)
        queues = [{"backups": name} | asdict(queue_of(wait)) for wait, name in (names | delayed).items()]
        result = {"distribution": model.distribution.describe(), "workers": workers, "rows": queues}
        print(json_text(result) if as_json else table(queues))
        return
    if backup_after:
        raise ValueError("--backup-after needs --work. To delay a code's redundant tasks, give --after.")
    rows = []
    for k in parse_ks(ks, workers):
        job = job_time(model, workers, k, code, After(after), chunks)
        row = {"k": k, "mean": job.mean, "p99": job.quantile(0.99), "busy": job.busy, "storage": workers / k}
        if arrival_rate is not None:
            queue = asdict(job.queue(arrival_rate))
            row |= {name: queue[name] for name in ("second_moment", "throughput", "mean_response")}
        rows.append(row)
    aim = "mean" if arrival_rate is None else "mean_response"
    # Figures that differ only by rounding are a tie, which goes to the larger k.
    best = min(rows, key=lambda row: (float(f"{row[aim]:.11g}"), -row["k"]))
    best_k = best["k"] if best[aim] < float("inf") else None
    if as_json:
        print(json_text({"model": model.describe(), "workers": workers, "rows": rows, "best_k": best_k}))
    else:
        name = aim.replace("_", " ")
        verdict = f"Best of these by the {name}: k = {best_k}."
        verdict = verdict if best_k else f"The {name} is infinite at each k."
        print(f"{table(rows)}\n\n{verdict} Busy is the workers' total time on one job.")
