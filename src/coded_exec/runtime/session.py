"""Joins a running Ray, or starts a private one, for as long as any cluster is open."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import auto_init_hook, ray_constants
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from ..errors import CodedExecError

# Left alone, Ray binds the host's address, reports on itself and writes a token to ~/.ray.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_AUTH_MODE": "token",
}
# The user's own values win over these.
_TUNING = {
    "RAY_worker_niceness": "0",  # at Ray's 15, any other process makes a straggler of a worker
    "RAY_enable_metrics_collection": "0",  # with no dashboard, nothing reads metrics or task events
    "RAY_task_events_report_interval_ms": "0",
}

_lock = threading.RLock()
_holders = 0
_undo = contextlib.ExitStack()  # all that was done to Ray and the environment for the open clusters
_private = False


@contextlib.contextmanager
def connection(address: str | None) -> Iterator[bool]:
    """Keeps Ray up, and yields whether it is a private one. A Ray that we did not start is left running."""
    global _holders, _private
    with _lock, contextlib.ExitStack() as undo:
        # Otherwise a call from one of our threads after ray.shutdown() would start a Ray with default settings.
        if not _holders:
            undo.enter_context(_setting(auto_init_hook, "enable_auto_connect", False))
            _private = False
        if not ray.is_initialized():
            # Under `uv run`, Ray would copy the working directory and build a second environment.
            undo.enter_context(_setting(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
            _private = address in (None, "local")
            _start(undo) if _private else _join(undo, str(address))
        elif address not in (None, "auto", "local"):
            _check_same(str(address))
        _undo.push(undo.pop_all())
        _holders += 1
    try:
        yield _private
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()


def require_ray() -> None:
    if not ray.is_initialized():
        raise CodedExecError(
            "Ray was shut down while this cluster was open. Close it and make a new Cluster."
        )


def _start(undo: contextlib.ExitStack) -> None:
    home = undo.enter_context(tempfile.TemporaryDirectory(prefix="coded-exec-", ignore_cleanup_errors=True))
    # Without this file in its home, Ray asks the cloud metadata addresses which cloud it is on.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    tuning = {name: value for name, value in _TUNING.items() if name not in os.environ}
    undo.callback(_reread_environment)
    undo.enter_context(_environment({**tuning, **_PRIVATE, "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
    undo.enter_context(_setting(ray_constants, "ENABLE_RAY_CLUSTER", False))
    _reread_environment()
    before = set(psutil.Process().children())
    started: list[psutil.Process] = []
    undo.callback(_shut_down, started)
    inherited = {
        "HOME": home,
        "CODED_EXEC_HOME": os.path.expanduser("~"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    try:
        with _environment(inherited), _interrupt_deferred():
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                object_store_memory=_store_bytes(),
            )
    except Exception as error:
        raise CodedExecError(f"Ray did not start on this machine: {error}") from error
    finally:
        started.extend(set(psutil.Process().children()) - before)
    # Ray prints a paragraph on standard output for each worker that dies, and for having more workers than
    # cores. Both are routine here. What workers print themselves takes another way, and still shows.
    undo.enter_context(_setting(ray._private.worker, "print_to_stdstream", _log_notice))


def _log_notice(notice: dict[str, Any], ignore_prefix: bool) -> None:
    logging.getLogger("coded_exec").info("Ray: %s", " ".join(notice["lines"]))


def _store_bytes() -> int | None:
    """Shards live in the object store, so it gets more than Ray's 30%. Its pages cost nothing until used."""
    if not os.path.isdir("/dev/shm"):
        return None
    memory = ray._common.utils.get_system_memory()  # knows a container's limit
    wanted = int(
        min(0.6 * memory, 0.7 * psutil.virtual_memory().available, 0.9 * shutil.disk_usage("/dev/shm").free)
    )
    return wanted if wanted > 0.3 * memory else None


def _shut_down(started: list[psutil.Process]) -> None:
    """Ray's own shutdown leaves agents and paused workers behind, so its whole process tree is ended."""
    tree = list(started)
    for process in started:
        with contextlib.suppress(psutil.Error):
            tree += process.children(recursive=True)
    try:
        ray.shutdown()
    finally:
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(started, timeout=2)


def _join(undo: contextlib.ExitStack, address: str) -> None:
    remedy = "Check the address with `ray status`, or leave it out to start a Ray on this machine."
    if "://" in address:
        raise ValueError(
            f"{address} is a Ray Client address, but the master must run on one of the cluster's nodes. "
            "Start the program there, with `ray submit`, and pass address='auto'."
        )
    try:
        if address != "auto":  # Ray retries a wrong address for many minutes
            parts = urlsplit(f"//{address}")
            if parts.port is None:
                raise ValueError("it must be 'auto' or host:port")
            socket.create_connection((parts.hostname, parts.port), timeout=5).close()
        undo.callback(ray.shutdown)
        with _interrupt_deferred():
            ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        raise CodedExecError(
            f"cannot join a Ray at {address!r}: {str(error).rstrip('.')}. {remedy}"
        ) from error


def _check_same(address: str) -> None:
    current = ray.get_runtime_context().gcs_address
    if current != ray._private.services.canonicalize_bootstrap_address(address):
        raise ValueError(
            f"this process is already connected to the Ray at {current}, not {address}. "
            "Leave address out, or close that connection first."
        )


def _reread_environment() -> None:
    """Ray reads these settings when it is imported, which may have been long before."""
    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """A Ctrl-C waits for the end of the block, and a second one does not.

    An interrupted `ray.init` leaves a core worker that `ray.shutdown` misses, and that crashes Python at exit.
    """
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def hold(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, usual) is not hold:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def _setting(module: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
