"""`Cluster`: it checks its arguments, starts the engine, and hands each kind of work to its package."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from .backend import nodes as ray_nodes
from .backend.actors import default_start_timeout, room_for_actors
from .backend.lifetime import require_not_forked
from .backend.session import connection
from .checkpoints.checkpoint import Stale, checked_stale
from .codes.layout import LinearCode
from .engine.context import Context, Injection
from .engine.master import Master, WorkerInfo
from .engine.monitor import Monitor
from .engine.resident import DriverOnly
from .errors import checked_int, checked_timeout
from .executor.cluster_map import ClusterMap
from .executor.workload import CallOptions
from .models.stragglers import Stragglers, checked_stragglers
from .records import Event, Record, Recorder
from .records.status import Status
from .scheduling.membership import Size
from .scheduling.policies import Policy, Speculative

if TYPE_CHECKING:
    from .planning.planner import Plan
    from .products.coded_matrix import CodedMatrix
    from .sums.scattered import Scattered

MAX_WORKERS = 4096
MAX_IN_FLIGHT = 1024  # each takes a slot of shared memory, of which there are twice as many
_SPECULATIVE = Speculative()


class Cluster(DriverOnly):
    """n Ray actors that hold data, and a master that serves jobs on it in order of arrival.

    It is closed by `close`, by its `with` block, or once nothing refers to it, its data or its jobs.
    It joins a Ray that is already initialised or is at `address`, and leaves that running. Otherwise it
    starts a private Ray on loopback, which ends with it.

    Args:
        workers: The number of workers, n, or a pair (least, most) to run as many as there is room for. On a joined
            Ray each worker of such a range claims one CPU, unless `ray_options` claims something.
        stragglers: Injected task times. It may be changed between jobs.
        log: A JSON Lines file, to which each job's record and each event are appended.
        address: "auto", or the host:port of a running Ray.
        transport: "direct", a socket to each worker, or "ray", actor calls alone.
        timeout: Seconds that a job, an item of `map` or the loading of a matrix may take.
        nodes: Wait for this many Ray nodes, the head among them, before placing workers.
        start_timeout: Seconds to wait for the nodes, and then for the workers. By default 60 + 2n, and
            resources that Ray lacks are an error at once.
        port: The direct channel's port on the master. By default any free one.
        restarts: How many times each worker is restarted after it dies. 0 switches that off.
        ray_options: Ray's actor options for each worker, such as {"num_cpus": 1}.
        in_flight: How many jobs are in service at once.
    """

    _called = "Cluster"

    def __init__(
        self,
        workers: int | tuple[int, int],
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
        in_flight: int = 1,
    ) -> None:
        size = _checked_size(workers)
        if transport not in ("direct", "ray"):
            raise ValueError(f"transport must be 'direct' or 'ray', not {transport!r}")
        stragglers, timeout = checked_stragglers(stragglers), checked_timeout("timeout", timeout)
        self._start_timeout = (
            None if start_timeout is None else checked_timeout("start_timeout", start_timeout)
        )
        start_limit = self._start_timeout or default_start_timeout(size.most)
        nodes = 1 if nodes is None else checked_int("nodes", nodes)
        port, restarts = checked_int("port", port or 0, 0, 65535), checked_int("restarts", restarts, 0)
        options = ray_nodes.checked_options(ray_options)
        in_flight = checked_int("in_flight", in_flight, 1, MAX_IN_FLIGHT)
        require_not_forked()
        with contextlib.ExitStack() as session, contextlib.ExitStack() as undo:
            recorder = session.enter_context(contextlib.closing(Recorder(log)))
            self._private = private = session.enter_context(connection(address))
            if private and nodes > 1:
                raise ValueError(f"nodes={nodes} needs the address= of a Ray cluster, such as 'auto'")
            if size.least < size.most and not private and not ray_nodes.claimed_resources(options):
                options["num_cpus"] = 1
            self._options = options
            undo.enter_context(ray_nodes.enough_nodes(nodes, start_limit))
            expected = self._room_for(size, running=0)
            master = Master(size.most, transport, port, options, restarts, in_flight, timeout, recorder)
            undo.callback(master.close)
            self._map = ClusterMap(
                lambda: len(master.placement.workers), recorder, start_limit, start_timeout is None
            )
            undo.callback(self._map.close)
            undo.callback(Monitor(recorder, partial(_status, master, self._map), self._map.follow).stop)
            master.resize(size, expected, start_limit)
            self._context = Context(master, recorder, timeout, undo.pop_all(), session.pop_all())
        self.stragglers = stragglers
        self._numbers = itertools.count(1)  # for the names of unnamed data
        self._resizing = threading.Lock()

    @property
    def workers(self) -> list[WorkerInfo]:
        """Each worker's `index`, `pid`, `node`, `node_id`, `restarts` and `state`: "up", "restarting" or "dead"."""
        return self._context.master.workers()

    @property
    def records(self) -> list[Record]:
        """The records of the latest 10,000 jobs, or of fewer if those have over 300,000 attempts in all.

        A job's record is here, and in the log, before its result is delivered.
        """
        return list(self._context.recorder.records.copy())

    @property
    def events(self) -> list[Event]:
        """The latest 10,000 things that have happened to its workers, its data and Ray's nodes."""
        return list(self._context.recorder.events.copy())

    def status(self) -> Status:
        """What each worker is doing now, and how many jobs are done, running and queued. It prints as a table."""
        return _status(self._context.master, self._map)

    @property
    def stragglers(self) -> Stragglers | None:
        """The injected times. After an assignment, every matrix counts its jobs from 0 again."""
        return self._context.injection.stragglers

    @stragglers.setter
    def stragglers(self, stragglers: Stragglers | None) -> None:
        self._context.injection = Injection(checked_stragglers(stragglers), self._context.injection.epoch + 1)

    def resize(self, workers: int | tuple[int, int]) -> None:
        """Changes the number of workers, or their range, while jobs go on. It returns once the data is in place.

        Sums keep their bits, and matrices with no k are encoded again. A matrix with a given k stays on its workers.
        If that cannot be done, it raises and leaves the cluster as it was.
        """
        size, master = _checked_size(workers), self._context.master
        with self._resizing, self._context.loading():
            expected = self._room_for(size, running=sum(worker.state == "up" for worker in master.workers()))
            master.resize(size, expected, self._start_timeout or default_start_timeout(size.most))

    def _room_for(self, size: Size, running: int) -> int:
        """How many workers of that size can be expected to start. Too few is an error, unless we are to wait."""
        if self._private:
            ray_nodes.check_processes_fit(size.most - running)
        if self._start_timeout is None:
            ray_nodes.check_room(self._options, size.least)
        return int(min(size.most, max(size.least, room_for_actors(self._options, running)[1])))

    def encode(
        self,
        matrix: Any,
        k: int | Literal["auto"] | None = None,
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
        columns: Iterable[object] | None = None,
        plan: "Plan | None" = None,
    ) -> "CodedMatrix":
        """Encodes a matrix into n shards, any k of which give a product, and leaves them on the workers.

        Args:
            matrix: A NumPy, SciPy sparse or galois array or a data frame; or row parts, as a list of those, of
                files or of `ObjectRef`s, as Parquet or as a Ray Dataset.
            k: With none, each worker computes its share of the plain rows, and parity only when another is late.
                Otherwise from 1 (replication) to n (splitting), or "auto" to probe the workers and plan.
            code: "gaussian", "reed-solomon", "vandermonde", "repetition", "sparse" or a `LinearCode`.
                By default Reed–Solomon for a galois array, and otherwise Gaussian.
            backup: With a k, when the redundant tasks start. By default `Immediately()`.
            chunks: With a k, the pieces that each shard is sent back in, so that slow workers contribute too.
            transpose: Encode a second copy, for `A.T`, `A.H` and `x @ A`.
            dtype: float32 for single precision.
            tolerance: The largest error, as a share of ‖row‖·‖x‖, before `AccuracyError`. By default 1e-8.
            precision: Bits of the fixed point in which Reed–Solomon takes floats. By default 45.
            tolerate: How many workers may be lost. With no k, by default a quarter of them, or all those of the
                fullest host if that is at most half. With k="auto", by default 1.
            probe: With k="auto", the seconds of probing. By default 10.
            name: What the records call this matrix.
            progress: Whether to show progress over row parts. By default, in a terminal or notebook.
            columns: The columns to take, by name or by number.
            plan: Takes k, the code, `backup`, `chunks` and `tolerate` from what `ce.plan` has chosen.
        """
        # SciPy is slow to import, and a program that only maps does not need it.
        from .products import encode as encoding

        setting = encoding.Redundancy(k, code, backup, chunks, tolerate, probe, plan)
        options = {"dtype": dtype, "tolerance": tolerance, "precision": precision}
        name = f"matrix {next(self._numbers)}" if name is None else str(name)
        with self._context.loading():
            return encoding.encode(
                self._context, matrix, setting, options, name, transpose, progress, columns
            )

    def scatter(
        self,
        data: Any,
        *,
        parts: int | None = None,
        tolerate: int = 1,
        load: Callable[[Any], Any] | None = None,
        columns: Iterable[object] | None = None,
        name: str | None = None,
    ) -> "Scattered":
        """Leaves the parts of some data on the workers, for exact sums of any function over them.

        Args:
            data: An array, a tensor, a sparse matrix, a data frame or a tuple or dict of them, which is cut by rows;
                a map-style PyTorch `Dataset`; Parquet or a Ray Dataset; or a list of the parts themselves: any
                objects, or `ObjectRef`s.
            parts: How many parts to cut, if there are that many rows. By default four for each of the most workers.
            tolerate: How many workers may be lost. One more than this holds each part. A lone worker tolerates 0.
            load: Runs once on each worker for each part that it holds, and gives what functions are called with.
            columns: The columns to take, by name or by number.
            name: What the records call this data.
        """
        from .data.parts import parts_of
        from .data.torch_datasets import dataset_parts, is_torch_dataset
        from .sums.scattered import MAX_PARTS, PARTS_EACH, Scattered

        context, n = self._context, self._context.master.membership.size.most
        tolerate = checked_int("tolerate", tolerate, 0, max(n - 1, 1))
        if load is not None and not callable(load):
            raise TypeError(f"load must be a function of a part, not {load!r:.60}")
        name = f"data {next(self._numbers)}" if name is None else str(name)
        count = PARTS_EACH * n if parts is None else checked_int("parts", parts, 1, MAX_PARTS)
        if isinstance(data, list) and parts not in (None, len(data)):
            raise ValueError(
                f"a list is its own parts, and this has {len(data)}, not {parts}. Leave parts= out."
            )
        if is_torch_dataset(data) and columns is not None:
            raise ValueError("a PyTorch Dataset has no columns to take. Leave columns= out.")
        with context.loading():
            if is_torch_dataset(data):
                cut = dataset_parts(data, count)
            else:
                cut = parts_of(data, count, context.timeout, columns, read=load is None)
            return Scattered(context, cut, n, tolerate, load, name)

    def map(
        self,
        function: Callable[[Any], Any],
        items: Iterable[object],
        *,
        backup: Policy | None = _SPECULATIVE,
        timeout: float | None = None,
        errors: Literal["raise", "return"] = "raise",
        retries: int = 3,
        progress: bool = False,
        ray_options: Mapping[str, Any] | None = None,
        name: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        stale: Stale = "raise",
    ) -> list[Any]:
        """`[function(item) for item in items]`, n at a time, with a backup for an item that runs late.

        The first result wins, and the loser is killed unless it ends within 5 s. So the function may run twice for
        an item, or be killed halfway.

        Args:
            backup: When a backup starts. None starts no backups.
            timeout: Seconds that each item may take from its first start. By default the cluster's.
            errors: "raise" raises the first failure. "return" puts each in its item's place in the list.
            retries: How many times an item is tried again after its process dies.
            progress: Whether to show progress.
            ray_options: Ray's actor options for each process, such as {"num_gpus": 1}.
            name: What the records call the function.
            checkpoint: A file that keeps finished items' results, so that running the program again skips them. It
                holds pickles, so give only a file of your own.
            stale: If the function has been edited since its results were stored: "raise", "keep" them or "redo" them.
        """
        self._context.master.require_open()
        if not callable(function):
            raise TypeError(
                f"map needs a function and then the items, but its first argument is {function!r}"
            )
        if errors not in ("raise", "return"):
            raise ValueError(f"errors must be 'raise' or 'return', not {errors!r}")
        limit = self._context.timeout if timeout is None else timeout
        options, actors = (
            CallOptions.checked(backup, limit, retries, self.stragglers),
            ray_nodes.checked_options(ray_options),
        )
        name = None if name is None else str(name)
        stale = checked_stale(stale)
        stored = None if checkpoint is None else self._map.checkpoint(checkpoint, stale)
        return self._map.map(
            function, items, options, actors, errors == "raise", bool(progress), name, stored
        )

    def close(self) -> None:
        """Stops the workers, and Ray too if it is ours. Unfinished jobs end with an error."""
        self._context.lifetime.close()

    def __repr__(self) -> str:
        up = sum(worker.state == "up" for worker in self.workers)
        return f"<Cluster, {up} of {len(self.workers)} workers up, {self._context.master.transport.name} transport>"


def _checked_size(workers: object) -> Size:
    if not isinstance(workers, tuple | list):
        return Size(*[checked_int("workers", workers, 1, MAX_WORKERS)] * 2)
    if len(workers) != 2:
        raise ValueError(f"workers must be a number or a pair (least, most), not {workers!r}")
    least = checked_int("the least workers", workers[0], 1, MAX_WORKERS)
    return Size(least, checked_int("the most workers", workers[1], least, MAX_WORKERS))


def _status(master: Master, mapping: ClusterMap) -> Status:
    each = [master.status(), *mapping.statuses()]
    counts = (sum(getattr(status, count) for status in each) for count in ("done", "running", "queued"))
    return Status(tuple(row for status in each for row in status.workers), *counts)
