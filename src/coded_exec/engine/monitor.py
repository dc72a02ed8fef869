"""A thread that watches a cluster or an executor, and reports what no single job shows.

It notices nodes that come and go and workers that stay slow, and writes a snapshot to the log while there is work.
Nothing here is on a job's path.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from ..backend.nodes import node_names
from ..backend.private_ray import draining_nodes
from ..records import Recorder
from ..records.status import Status, WorkerRow, duration

INTERVAL = 0.5  # seconds between two looks
STATUS_INTERVAL = 3.0  # seconds between two snapshots in the log
MAX_LOGGED_WORKERS = 64  # in a snapshot. Those in trouble come first.
SLOW_SPEED = 0.4  # Below this share of the median speed a worker is slow. It has recovered at twice this.
SLOW_SECONDS = 5.0  # for which a worker must be slow, stalled or stopped before that is an event


class Monitor:
    """`on_change` gets the draining nodes after any change of nodes. Neither function may keep its owner alive."""

    def __init__(
        self, recorder: Recorder, status: Callable[[], Status], on_change: Callable[[Collection[str]], None]
    ) -> None:
        self._recorder, self._status, self._on_change = recorder, status, on_change
        self._nodes, self._draining = node_names(), frozenset[str]()
        # By a worker's name and pid: since when it has been slow, or infinity once that has been reported.
        self._slow_since: dict[tuple[str, int], float] = {}
        self._speeds: dict[tuple[str, int], float | None] = {}  # when each began to be slow
        self._logged: Status | None = None
        self._log_at = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="coded-exec monitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Comes before the workers are ended, so that the last snapshot shows them as they were."""
        if not self._closed.is_set():
            self._closed.set()
            self._recorder.wake()
            if self._thread is not threading.current_thread():
                self._thread.join(5)
            self._log(self._status(), closed=True)

    def _run(self) -> None:
        while True:
            try:
                self._recorder.show_events(INTERVAL)
                if self._closed.is_set():
                    return
                with contextlib.suppress(Exception):  # Ray may be shutting down.
                    self._look_at_nodes()
                now, status = time.monotonic(), self._status()
                self._look_at_workers(status, now)
                if now >= self._log_at and (status.running or status.queued or status != self._logged):
                    self._log(status, closed=False)
                    self._logged, self._log_at = status, now + STATUS_INTERVAL
            except Exception:
                logging.getLogger("coded_exec").exception("the monitor has failed, but jobs are not affected")
                return

    def _look_at_nodes(self) -> None:
        before, self._nodes = self._nodes, node_names()
        drained, self._draining = self._draining, draining_nodes().intersection(self._nodes)
        if before.keys() != self._nodes.keys() or drained != self._draining:
            self._on_change(self._draining)
        for node in (self._nodes[node_id] for node_id in self._draining - drained):
            self._recorder.event(
                "node_draining", f"node {node} is draining, so its work moves elsewhere", node=node
            )
        for node_id in self._nodes.keys() - before.keys():
            self._recorder.event(
                "node_joined", f"node {self._nodes[node_id]} joined", node=self._nodes[node_id]
            )
        for node_id in before.keys() - self._nodes.keys():
            self._recorder.event(
                "node_left", f"node {before[node_id]} left or was lost", node=before[node_id]
            )

    def _look_at_workers(self, status: Status, now: float) -> None:
        before, speeds, self._slow_since, self._speeds = self._slow_since, self._speeds, {}, {}
        for row in status.workers:
            since = before.get(key := (row.name, row.pid))
            bar = SLOW_SPEED * (2 if since == math.inf else 1)
            lagging = row.state == "up" and row.speed is not None and row.speed < bar
            if row.state in ("stopped", "stalled") or lagging:
                self._slow_since[key] = since = now if since is None else since
                self._speeds[key] = speeds.get(key, row.speed)
                # A speed is that of the latest work, so one that has not changed shows only that work has paused.
                if now >= since + SLOW_SECONDS and not (lagging and row.speed == self._speeds[key]):
                    self._slow_since[key] = math.inf
                    self._recorder.event("slow", _slowness(row, now - since), row.index, row.node)

    def _log(self, status: Status, closed: bool) -> None:
        if log := self._recorder.log:
            if len(status.workers) > MAX_LOGGED_WORKERS:
                worst = sorted(status.workers, key=lambda row: (row.is_well, row.speed or 1))
                status = replace(status, workers=tuple(worst[:MAX_LOGGED_WORKERS]))
            log.append_status(self._recorder.run, status, closed)


def _slowness(row: WorkerRow, seconds: float) -> str:
    who = f"{row.name} (pid {row.pid} on {row.node})"
    if row.state == "stopped":
        return f"{who} has been stopped for {duration(seconds)}, as by SIGSTOP"
    if row.state == "stalled":
        return f"{who} has not answered for {duration(row.seconds or seconds)}, long after the others did"
    return f"{who} has been running at {row.speed:.2f}× the median speed for {duration(seconds)}"
