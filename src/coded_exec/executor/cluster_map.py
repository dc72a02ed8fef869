"""`Cluster.map`, as a front end to the Executor's machinery."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any

from ..backend.nodes import check_room, claimed_resources
from ..checkpoints.checkpoint import Checkpoint, Stale, checkpoint_path, open_checkpoint
from ..errors import CodedExecError
from ..records import Recorder
from ..records.status import Status
from .client import Client
from .loop import FunctionLoop
from .workload import CallOptions, Failure

MAX_ITEMS = 1_000_000
# With this many items a worker or fewer, each travels alone. Batches would save only milliseconds, and the log would
# lose each item's own time.
UNBATCHED_ITEMS = 16
_CLOSED = "the cluster was closed during map"


class ClusterMap:
    """A cluster's processes for functions. Each set of `ray_options` gets a loop and processes of its own.

    `n` gives the cluster's present number of workers.
    """

    def __init__(
        self, n: Callable[[], int], recorder: Recorder, start_timeout: float, check_room: bool
    ) -> None:
        self._n, self._recorder, self._start_timeout = n, recorder, start_timeout
        self._check_room = check_room  # whether resources that Ray lacks are an error, or worth waiting for
        self._clients: list[tuple[dict[str, Any], Client]] = []  # by `ray_options`, which cannot be hashed
        # A checkpoint stays open with the cluster, so that equal calls in two of its maps stay distinct.
        self._checkpoints: dict[tuple[str, Stale], Checkpoint] = {}
        self._closing = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._closed = False

    def map(
        self,
        function: Callable[[Any], Any],
        given: Iterable[object],
        options: CallOptions,
        ray_options: dict[str, Any],
        raising: bool,
        show_progress: bool,
        name: str | None,
        checkpoint: Checkpoint | None,
    ) -> list[Any]:
        items = list(itertools.islice(given, MAX_ITEMS + 1))
        if len(items) > MAX_ITEMS:
            raise ValueError(f"map takes at most {MAX_ITEMS:,} items. For more, use an Executor's imap.")
        if not items:
            return []
        client, chunk = self._client(ray_options), 1 if len(items) <= UNBATCHED_ITEMS * self._n() else None
        stream = client.stream(
            function, options, chunk, len(items), name=name, progress=show_progress, checkpoint=checkpoint
        )
        results: list[object] = [None] * len(items)
        try:
            client.start(stream, items, "eager")
            for number, result in stream.arrivals(ordered=False, raising=raising):
                # It is raised here because a generator cannot raise the user's StopIteration.
                if type(result) is Failure:
                    raise result.error
                results[number] = result
        except BaseException as error:
            stream.cancel(error, wait=True)
            raise
        return results

    def checkpoint(self, path: str | os.PathLike[str], stale: Stale) -> Checkpoint:
        with self._lock:
            if self._closed:
                raise CodedExecError(_CLOSED)
            if (key := (checkpoint_path(path), stale)) not in self._checkpoints:
                self._checkpoints[key] = self._closing.enter_context(open_checkpoint(path, stale))
            return self._checkpoints[key]

    def follow(self, draining: Collection[str]) -> None:
        for _, client in self._clients:
            client.loop.follow(None, draining)

    def statuses(self) -> list[Status]:
        return [client.loop.status() for _, client in self._clients]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for _, client in self._clients:
            client.abort(CodedExecError(_CLOSED))
        self._closing.close()

    def _client(self, ray_options: dict[str, Any]) -> Client:
        if self._check_room:
            check_room(ray_options, 1)
        with self._lock:
            if self._closed:
                raise CodedExecError(_CLOSED)
            self._clients = [entry for entry in self._clients if not entry[1].loop.error]
            claims, found = bool(claimed_resources(ray_options)), None
            for its_options, client in self._clients:
                if its_options == ray_options:
                    found = client
                elif claims and claimed_resources(its_options):
                    client.loop.release()  # its idle processes may hold the very resources that are wanted
            if found is None:
                loop = FunctionLoop(
                    self._n(),
                    ray_options,
                    self._start_timeout,
                    self._recorder,
                    for_map=True,
                    release_when_idle=claims,
                )
                self._clients.append((ray_options, found := Client(loop)))
            found.loop.follow(self._n())
            return found
