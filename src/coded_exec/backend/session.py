"""Joins a running Ray, or starts a private one, for as long as any Cluster or Executor is open."""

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
from .output import SOCKET_VARIABLE
from .private_ray import private_ray
from .process_state import interrupt_deferred, setting, sigterm_exits, sigterm_kept
from .worker_setup import hash_seed, startup_variables

PROBE_TIMEOUT = 5  # seconds to find out whether anything listens at an address

_lock = threading.RLock()  # guards the four below
_holders = 0  # how many blocks of `connection` are open
_undo = contextlib.ExitStack()  # It restores Ray and this process, when the last of those blocks ends.
_private = False  # whether the running Ray is one that we started
_hash_seed = ""  # It is fixed for as long as Ray is held, so that a restarted worker agrees with the others.


@contextlib.contextmanager
def connection(address: str | None) -> Iterator[bool]:
    """Keeps Ray up until the block ends, and yields whether it is a private one that we started.

    If this process is already connected to Ray, that connection is used. Otherwise `address` or RAY_ADDRESS says which
    Ray to join. With neither, or with "local", a private Ray is started. A Ray that we did not start is left running.
    """
    global _holders, _private, _hash_seed
    with _lock, contextlib.ExitStack() as undo:
        if not _holders:
            undo.enter_context(setting(ray, "init", _without_auto_init(ray.init)))
            undo.enter_context(sigterm_exits())
            _private, _hash_seed = False, hash_seed()
        if not ray.is_initialized():
            from_environment = os.environ.get("RAY_ADDRESS") if address in (None, "auto") else None
            address = from_environment or address
            _private = address in (None, "local")
            if _private:
                undo.enter_context(private_ray(_init, _shutdown, startup_variables(_hash_seed, threads=1)))
            else:
                _join(undo, str(address), bool(from_environment))
        elif address not in (None, "auto", "local"):
            _check_same_ray(str(address))
        _undo.push(undo.pop_all())
        _holders += 1
    try:
        yield _private
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()


def is_private() -> bool:
    """Whether the running Ray is one that we started."""
    return _private


def missing_variables(threads: int) -> dict[str, str]:
    """The `startup_variables` for an actor with that many threads, less those that it will have anyway.

    They must go in its runtime environment, which makes it slower to start. So a private Ray has the usual ones in
    all its processes. A variable in the job's runtime environment is the user's choice, and stays.
    """
    inherited = startup_variables(_hash_seed, threads=1) if _private else {}
    missing = dict(startup_variables(_hash_seed, threads).items() - inherited.items())
    if "PYTHONHASHSEED" in ray.get_runtime_context().runtime_env.get("env_vars", ()):
        missing.pop("PYTHONHASHSEED", None)
    # A joined Ray may be another program's private one, and our output is not for that program's terminal.
    return missing if _private else missing | {SOCKET_VARIABLE: ""}


def require_ray() -> None:
    if not ray.is_initialized():
        raise CodedExecError(
            "Ray was shut down while this cluster was open. Close it and make a new Cluster."
        )


def _without_auto_init(init: Callable[..., object]) -> Callable[..., object]:
    """Wraps `ray.init` so that this package never starts a Ray by accident.

    After `ray.shutdown()`, most calls to Ray first run `ray.init()` with no arguments. A Ray started that way would
    listen on the network and query cloud metadata addresses, so when the call comes from our code, it raises instead.
    """

    @functools.wraps(init)
    def guarded(*arguments: object, **options: object) -> object:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        from_us = any(name.startswith("coded_exec.") and name != __name__ for name in callers)
        if from_us and not (arguments or options):
            require_ray()
        return init(*arguments, **options)

    return guarded


def _init(**options: Any) -> None:
    with interrupt_deferred(), sigterm_kept(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tip: ", FutureWarning)  # The tip is about Ray's plans for GPUs.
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
        if address != "auto":  # Try the address first, since Ray would retry a wrong one for many minutes.
            socket.create_connection(_host_and_port(address), timeout=PROBE_TIMEOUT).close()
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


def _check_same_ray(address: str) -> None:
    """Raises unless the address is that of the Ray to which this process is already connected."""
    current = ray.get_runtime_context().gcs_address
    with contextlib.suppress(OSError, ValueError):
        if address == current or _endpoints(address) & _endpoints(current):
            return
    raise ValueError(
        f"this process is already connected to the Ray at {current}, not {address}. "
        "Leave address out, or close that connection first."
    )


def _endpoints(address: str) -> set[tuple[str, int]]:
    """The IP addresses and port that an address may mean. Ray takes loopback to mean any address of this machine."""
    host, port = _host_and_port(address)
    hosts = {str(found[4][0]) for found in socket.getaddrinfo(host, port)}
    if any(ipaddress.ip_address(each).is_loopback for each in hosts):
        hosts |= {own.address for interface in psutil.net_if_addrs().values() for own in interface}
    return {(each, port) for each in hosts}
