"""`Cluster`, which ties the rest together."""

import atexit
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from .codes.layout import LinearCode, layout
from .errors import real, time_limit, whole
from .functions.calls import Mapper
from .models.stragglers import Stragglers
from .operations.products import Context
from .records import Journal
from .runtime import nodes as ray_nodes
from .runtime.calls import RayTransport
from .runtime.direct import DirectTransport
from .runtime.master import Master
from .runtime.pool import Pool, WorkerInfo
from .runtime.session import connection
from .scheduling.policies import Policy, Speculative, policy

if TYPE_CHECKING:
    from .operations.operator import CodedMatrix

MOST_WORKERS = 4096
_SPECULATIVE = Speculative()


class Cluster:
    """n Ray actors, and a master that serves one job at a time, in order of arrival.

    It joins a Ray that is already initialised or is at `address`, and leaves that running. Otherwise it
    starts a private Ray on loopback, which ends with it.

    Args:
        workers: The number of workers, n.
        stragglers: Injected task times. It may be changed between jobs.
        log: A JSON Lines file, to which each job appends its record.
        address: "auto", or the host:port of a running Ray.
        transport: "direct", a socket to each worker, or "ray", actor calls alone.
        timeout: Seconds that a job, an item of `map` or the loading of a matrix may take.
        nodes: Wait for this many Ray nodes, the head among them, before placing workers.
        start_timeout: Seconds to wait for the nodes, and then for the workers. By default 60 + 2n, and
            resources that Ray lacks are an error at once.
        port: The direct channel's port on the master. By default any free one.
        restarts: How many times each worker is restarted after it dies. 0 switches that off.
        ray_options: Ray's actor options for each worker, such as {"num_cpus": 1}.
    """

    def __init__(
        self,
        workers: int,
        *,
        stragglers: Stragglers | None = None,
        log: str | os.PathLike[str] | None = None,
        address: str | None = None,
        transport: Literal["direct", "ray"] = "direct",
        timeout: float = 600,
        nodes: int | None = None,
        start_timeout: float | None = None,
        port: int | None = None,
        restarts: int = 100,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        n = whole("workers", workers, 1, MOST_WORKERS)
        if transport not in ("direct", "ray"):
            raise ValueError(f"transport must be 'direct' or 'ray', not {transport!r}")
        injection, timeout = _injection(stragglers), time_limit("timeout", timeout)
        patience = 60.0 + 2 * n if start_timeout is None else time_limit("start_timeout", start_timeout)
        nodes = 1 if nodes is None else whole("nodes", nodes)
        port, restarts = whole("port", port or 0, 0, 65535), whole("restarts", restarts, 0)
        options = ray_nodes.checked_options(ray_options)
        with contextlib.ExitStack() as undo:
            journal = undo.enter_context(contextlib.closing(Journal(log)))
            if undo.enter_context(connection(address)):
                if nodes > 1:
                    raise ValueError(f"nodes={nodes} needs the address= of a Ray cluster, such as 'auto'")
                ray_nodes.check_processes_fit(n)
            undo.enter_context(ray_nodes.enough_nodes(nodes, patience))
            if start_timeout is None:
                ray_nodes.check_room(options, n)
            self._pool = Pool(
                n, DirectTransport(n, port) if transport == "direct" else RayTransport(), options, restarts
            )
            master = Master(self._pool)
            self._context = Context(master, timeout, journal.write, injection, journal.run)
            self._mapper = Mapper(n, journal, patience, check_room=start_timeout is None)
            undo.callback(self._pool.close)
            undo.callback(self._mapper.close)
            undo.callback(master.close)
            self._pool.start(patience)
            self._undo = undo.pop_all()
        self._numbers = itertools.count(1)
        atexit.register(self.close)

    @property
    def workers(self) -> list[WorkerInfo]:
        """Each worker's `index`, `pid`, `node`, `node_id` and `state`: "up", "restarting" or "dead"."""
        return self._pool.info()

    @property
    def stragglers(self) -> Stragglers | None:
        """The injected times. After an assignment, every matrix counts its jobs from 0 again."""
        return self._context.injection[0]

    @stragglers.setter
    def stragglers(self, stragglers: Stragglers | None) -> None:
        self._context.injection = _injection(stragglers)

    def encode(
        self,
        matrix: Any,
        k: int | Literal["auto"],
        *,
        code: str | LinearCode | None = None,
        backup: Policy | None = None,
        chunks: int = 1,
        transpose: bool = False,
        dtype: Any = None,
        tolerance: float | None = None,
        precision: int | None = None,
        tolerate: int | None = None,
        probe: float | None = None,
        name: str | None = None,
        progress: bool | None = None,
    ) -> "CodedMatrix":
        """Encodes a matrix into n shards, any k of which give a product, and leaves them on the workers.

        Args:
            matrix: A NumPy, SciPy sparse or galois array, or a list of .npy or .npz files of row parts.
            k: From 1 (replication) to n (splitting), or "auto" to probe the workers and plan.
            code: "gaussian", "reed-solomon", "vandermonde", "repetition", "sparse" or a `LinearCode`.
                By default Reed–Solomon for a galois array, and otherwise Gaussian.
            backup: When the redundant tasks start. By default `Immediately()`.
            chunks: Pieces that each shard is sent back in, so that slow workers contribute too.
            transpose: Encode a second copy, for `A.T`, `A.H` and `x @ A`.
            dtype: float32 for single precision.
            tolerance: The largest error, as a share of ‖row‖·‖x‖, before `AccuracyError`. By default 1e-8.
            precision: Bits of the fixed point in which Reed–Solomon takes floats. By default 45.
            tolerate: With k="auto", the number of workers to keep spare. By default 1.
            probe: With k="auto", the seconds of probing. By default 10.
            name: What the records call this matrix.
            progress: Whether to show progress over row parts. By default, in a terminal or notebook.
        """
        # SciPy is slow to import, and a program that only maps does not need it.
        from .operations.loading import Recipe, check_dense_fit, load, warn_if_crowded
        from .operations.operator import CodedMatrix
        from .operations.sources import source_of

        context, n, chosen = self._context, len(self._pool.workers), policy(backup)
        context.master.require_open()
        auto = isinstance(k, str) and k == "auto"
        if auto:
            tolerate = whole("tolerate", min(1, n - 1) if tolerate is None else tolerate, 0, n - 1)
            probe = real("probe", 10 if probe is None else probe, positive=True)
        elif tolerate is not None or probe is not None:
            raise ValueError("tolerate= and probe= go with k='auto'. A given k tolerates n−k lost workers.")
        shape = layout(code, n, n if auto else k, chunks)  # type: ignore[arg-type]
        if auto:
            from .operations import probing

            probing.check_plannable(shape, chosen)
        check_dense_fit(self._pool, matrix, shape)
        source = source_of(matrix, context.timeout, progress)
        symmetry = source.symmetry()
        recipe = Recipe(
            f"matrix {next(self._numbers)}" if name is None else str(name),
            [source, source.transposed()] if transpose and not symmetry else [source],
            {"default_code": code is None, "dtype": dtype, "tolerance": tolerance, "precision": precision},
        )
        plan = None
        if tolerate is not None and probe is not None:
            plan = probing.choose(context, recipe, shape, tolerate, probe)
            shape = layout(code, n, plan.k, chunks)
        products = load(context, recipe, shape, chosen)
        warn_if_crowded(self._pool, shape)
        return CodedMatrix(products, symmetry, plan)

    def map(
        self,
        function: Callable[[Any], Any],
        items: Iterable[Any],
        *,
        backup: Policy | None = _SPECULATIVE,
        timeout: float | None = None,
        errors: Literal["raise", "return"] = "raise",
        retries: int = 3,
        progress: bool = False,
        ray_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> list[Any]:
        """`[function(item) for item in items]`, n at a time, with a backup copy for an item that runs late.

        The first result wins, and the loser's process is killed. So the function may run twice for an item,
        or be killed halfway.

        Args:
            backup: When a copy starts. None starts no copies.
            timeout: Seconds that each item may take from its first start. By default the cluster's.
            errors: "raise" raises the first failure. "return" puts each in its item's place in the list.
            retries: How many times an item is tried again after its process dies.
            progress: Whether to show progress.
            ray_options: Ray's actor options for each process, such as {"num_gpus": 1}.
            name: What the records call the function.
        """
        self._context.master.require_open()
        if not callable(function):
            raise TypeError(
                f"map needs a function and then the items, but its first argument is {function!r}"
            )
        if errors not in ("raise", "return"):
            raise ValueError(f"errors must be 'raise' or 'return', not {errors!r}")
        return self._mapper.map(
            function,
            items,
            None if backup is None else policy(backup),
            self._context.timeout if timeout is None else time_limit("timeout", timeout),
            errors == "raise",
            whole("retries", retries, 0),
            bool(progress),
            ray_nodes.checked_options(ray_options),
            self.stragglers,
            None if name is None else str(name),
        )

    def close(self) -> None:
        """Stops the workers, and Ray too if it is ours. Unfinished jobs end with an error."""
        atexit.unregister(self.close)
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        up = sum(worker.state == "up" for worker in self.workers)
        return f"<Cluster, {up} of {len(self.workers)} workers up, {self._pool.transport.name} transport>"


def _injection(stragglers: Any) -> tuple[Stragglers | None]:
    if stragglers is not None and not isinstance(stragglers, Stragglers):
        raise TypeError(f"stragglers must be None or Stragglers(model, unit=...), not {stragglers!r}")
    return (stragglers,)
