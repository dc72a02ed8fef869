"""Joins a running Ray, or starts a private one, for as long as any cluster is open."""

import contextlib
import functools
import ipaddress
import logging
import os
import socket
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray

from ..errors import CodedExecError
from .private_ray import private_ray
from .process_state import interrupt_deferred, setting, sigterm_exits, sigterm_kept

_lock = threading.RLock()
_holders = 0
_undo = contextlib.ExitStack()  # all that was done to Ray and the environment for the open clusters
_private = False


@contextlib.contextmanager
def connection(address: str | None) -> Iterator[bool]:
    """Keeps Ray up, and yields whether it is a private one. A Ray that we did not start is left running."""
    global _holders, _private
    with _lock, contextlib.ExitStack() as undo:
        if not _holders:
            undo.enter_context(setting(ray, "init", _never_by_itself(ray.init)))
            _private = False
        if not ray.is_initialized():
            undo.enter_context(sigterm_exits())
            given = os.environ.get("RAY_ADDRESS") if address in (None, "auto") else None
            _private = (given or address) in (None, "local")
            if _private:
                undo.enter_context(private_ray(_init, _shutdown))
            else:
                _join(undo, str(given or address), bool(given))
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


def _never_by_itself(init: Callable[..., Any]) -> Callable[..., Any]:
    """After `ray.shutdown()`, a call to Ray runs a bare `ray.init()`. Ours must not: that Ray would reach out."""

    @functools.wraps(init)
    def guarded(*arguments: Any, **options: Any) -> Any:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if not (arguments or options) and any(
            name.startswith("coded_exec.") and name != __name__ for name in callers
        ):
            require_ray()
        return init(*arguments, **options)

    return guarded


def _init(**options: Any) -> None:
    with interrupt_deferred(), sigterm_kept(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tip: ", FutureWarning)  # about Ray's own plans for GPUs
        ray.init(logging_level=logging.ERROR, **options)


def _shutdown() -> None:
    with sigterm_kept():
        ray.shutdown()


def _join(undo: contextlib.ExitStack, address: str, from_environment: bool) -> None:
    named = f"RAY_ADDRESS={address}" if from_environment else repr(address)
    otherwise = "pass address='local'" if from_environment else "leave it out"
    if "://" in address:
        raise ValueError(
            f"{named} is the address of a Ray Client server or a dashboard, but the master must run on one of "
            f"the cluster's nodes. Start the program there, with `ray job submit`, or {otherwise} to start a "
            "Ray on this machine."
        )
    try:
        if address != "auto":  # Ray retries a wrong address for many minutes
            socket.create_connection(_host_and_port(address), timeout=5).close()
        undo.callback(_shutdown)
        _init(address=address)
    except Exception as error:
        raise CodedExecError(
            f"cannot join a Ray at {named}: {str(error).rstrip('.')}. Check the address with `ray status`, "
            f"or {otherwise} to start a Ray on this machine."
        ) from error


def _host_and_port(address: str) -> tuple[str, int]:
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.port is None:
        raise ValueError("it must be 'auto' or host:port")
    return parts.hostname, parts.port


def _check_same(address: str) -> None:
    current = ray.get_runtime_context().gcs_address
    with contextlib.suppress(OSError, ValueError):
        if address == current or _ends(address) & _ends(current):
            return
    raise ValueError(
        f"this process is already connected to the Ray at {current}, not {address}. "
        "Leave address out, or close that connection first."
    )


def _ends(address: str) -> set[tuple[str, int]]:
    """What an address may stand for. To Ray, a loopback address is this machine under any of its own."""
    host, port = _host_and_port(address)
    hosts = {str(found[4][0]) for found in socket.getaddrinfo(host, port)}
    if any(ipaddress.ip_address(each).is_loopback for each in hosts):
        hosts |= {own.address for card in psutil.net_if_addrs().values() for own in card}
    return {(each, port) for each in hosts}
