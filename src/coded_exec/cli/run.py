"""`coded-exec run`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import DelayOption, KsOption, WorkersOption, parse_delay, parse_ks


def run(
    matrix: Annotated[
        Path | None, Argument(help="Matrix Market, .npy, .npz, Parquet, .mat, .tar.gz or a table.")
    ] = None,
    workers: WorkersOption = 12,
    k: KsOption = None,
    delay: DelayOption = None,
    scaling: Annotated[str | None, Option(help="server (the default), data or additive.")] = None,
    delta: Annotated[float | None, Option(help="The fixed part of a task's time. [default: 0]")] = None,
    unit: Annotated[float, Option(help="Seconds in one unit of the model's time.")] = 0.002,
    jobs: Annotated[int, Option(help="Jobs for each k.")] = 50,
    seed: Annotated[int, Option(help="Seeds the injected times and the vectors.")] = 0,
    log: Annotated[Path | None, Option(help="Append each job's record to this file.")] = None,
    vector: Annotated[Path | None, Option(help="Compute one product, with this vector.")] = None,
    out: Annotated[Path | None, Option(help="Where --vector's product goes: .npy, or else text.")] = None,
    code: Annotated[
        str | None, Option(help="gaussian, reed-solomon, vandermonde, repetition or sparse.")
    ] = None,
    field: Annotated[
        str | None, Option(help="Work in the finite field of this order, such as 65537 or 2^8.")
    ] = None,
    chunks: Annotated[int, Option(help="Pieces that each shard is sent back in.")] = 1,
    tolerance: Annotated[float | None, Option(help="The largest error, as a share of ‖row‖·‖x‖.")] = None,
    address: Annotated[str | None, Option(help="A running Ray: auto or host:port.")] = None,
    transport: Annotated[str, Option(help="direct or ray.")] = "direct",
    timeout: Annotated[float, Option(help="Seconds that a job may take.")] = 600,
    tolerate: Annotated[
        int | None, Option(help="Spare workers in the row for no k, which is shown unless only --k is given.")
    ] = None,
) -> None:
    """Time coded products on Ray for each k and for no k, beside theory. With no matrix, run a demonstration."""
    import numpy as np

    from ..cluster import Cluster
    from ..codes.layout import adaptive_code, default_tolerate, layout
    from ..data.formats.matrices import read_matrix, read_vector
    from ..errors import checked_int
    from ..models.service import ServiceModel
    from ..models.stragglers import Stragglers
    from . import trial

    checked_int("--jobs", jobs, 1, 1_000_000)
    ks = parse_ks(k, workers)
    if vector is not None:
        if not k:
            ks = [workers - default_tolerate(workers)] if tolerate is None else []
        if len(ks) > 1 or matrix is None:
            raise ValueError("--vector computes one product, so it needs a matrix and at most one --k")
    if out is not None and (vector is None or not out.parent.is_dir()):
        raise ValueError("--out needs --vector, and a folder that exists")
    if matrix is None and delay is None:
        delay, scaling, delta = "exp:mean=5", scaling or "data", 5 if delta is None else delta
    if delay is None and (scaling, delta) != (None, None):
        raise ValueError(
            "--scaling and --delta describe injected times, so they need --delay, such as exp:mean=5"
        )
    model = None if delay is None else ServiceModel(parse_delay(delay), scaling or "server", delta or 0)
    stragglers = None if model is None else Stragglers(model, unit, seed)
    # Whatever the library would refuse is refused here, before Ray starts.
    for each in ks:
        size = layout(code, workers, each, chunks).size
        if model:
            model.check_size(size)
    # The arguments of `Cluster.encode` that differ between the rows of the table, by k.
    rows: dict[int | None, dict[str, Any]] = {each: {"chunks": chunks} for each in ks}
    if tolerate is not None or not k:
        spare = default_tolerate(workers) if tolerate is None else tolerate
        size = adaptive_code(code, workers, spare).size
        if model and tolerate is not None:
            model.check_size(size)
        if not model or model.allows(size):
            rows[None] = {"tolerate": spare}
    if vector is not None and tolerate is not None and k:
        raise ValueError("--vector computes one product, so it takes --k or --tolerate, not both")

    rng = np.random.default_rng(checked_int("--seed", seed, 0))
    plain = rng.integers(0, 2, (1200, 200)) if matrix is None else read_matrix(matrix)
    x = None if vector is None else read_vector(vector)
    if x is not None and len(x) != plain.shape[1]:
        raise ValueError(f"{vector} has {len(x)} entries, but the matrix has {plain.shape[1]} columns")
    if field is not None:
        plain = trial.in_field(plain, field, "the matrix")
        x = None if x is None else trial.in_field(x, field, "the vector")
    name = "a generated matrix" if matrix is None else matrix.name
    trial.say(f"{name}, {plain.shape[0]} × {plain.shape[1]}. Starting {workers} workers.")
    unchecked: Any = transport  # `Cluster` checks it
    with Cluster(
        workers, stragglers=stragglers, log=log, address=address, transport=unchecked, timeout=timeout
    ) as cluster:
        encode = partial(cluster.encode, plain, code=code, tolerance=tolerance, name=name)
        encoders = {each: partial(encode, each, **arguments) for each, arguments in rows.items()}
        if x is not None:
            trial.save(encoders[ks[0] if ks else None]().run(x), out)
        else:
            trial.Trial(plain, code, rng).sweep(encoders, jobs, injected=stragglers is not None)
