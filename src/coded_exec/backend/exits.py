"""Finds out why one of our actors died.

Ray reports its own reasons, such as a lost node or its memory monitor. For any other death it says only that the
connection closed, and only a process's parent learns its signal. So each actor has `faulthandler` write to a file on
its node as it dies, and the driver reads that. SIGKILL leaves nothing there, and is known by that.
"""

import contextlib
import faulthandler
import os
import re
import signal
from pathlib import Path

import psutil
from ray.exceptions import OutOfMemoryError, RayActorError

from .private_ray import logs_folder
from .ray_errors import summarize_error

_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_NO_TRACE = "SIGKILL, as when memory runs out, or an exit in native code"
_UNKNOWN = "its process ended, for a reason that Ray does not give"


def _exit_file(pid: int) -> Path:
    return Path(logs_folder(), f"coded-exec-{pid}.exit")


def record_exit() -> None:
    """Runs once in each actor, after anything else that sets the handler of SIGTERM."""
    pid, real_exit = os.getpid(), os._exit

    def exit_noted(status: int) -> None:
        if os.getpid() == pid:  # and not a forked child
            with contextlib.suppress(OSError):
                os.write(descriptor, b"os._exit(%d)" % status)
        real_exit(status)

    with contextlib.suppress(Exception):  # Then a death's cause is unknown.
        descriptor = os.open(_exit_file(pid), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        faulthandler.enable(descriptor, all_threads=False)
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=True, chain=True)
        os._exit = exit_noted  # type: ignore[assignment]


def rays_reason(error: BaseException) -> str | None:
    """Why an actor died, if Ray knows. Otherwise `recorded_reason` may."""
    text = str(error)
    if isinstance(error, OutOfMemoryError) or re.search("running low on memory|NODE_OUT_OF_MEMORY", text):
        return "Ray's memory monitor killed it, since its node was low on memory"
    if not isinstance(error, RayActorError):
        return summarize_error(error)
    if "preempted" in text:
        return "its node was preempted"
    if re.search("node (has|was) (died|terminated)|node.* (is dead|has died)", text):
        return "its node died"
    return "it was killed by `ray.kill`" if "ray.kill" in text else None


def recorded_reason(pid: int) -> str:
    """It must run on the node of the actor that had this pid."""
    try:
        text = _exit_file(pid).read_text(errors="replace")
    except Exception:
        return _UNKNOWN
    if text.startswith("os._exit"):
        return f"it called {text}"
    if fatal := re.search("Fatal Python error: (.*)", text):
        name = next((name for words, name in _SIGNALS.items() if words in fatal[1]), fatal[1])
        where = re.search(r'File "(.*)", line (\d+) in (.*)', text)
        return name + (f" in {where[3]} at {os.path.basename(where[1])}:{where[2]}" if where else "")
    return "SIGTERM" if text else _NO_TRACE


def is_stopped(pid: int) -> bool:
    """Whether a process on this machine is stopped, as by SIGSTOP or a debugger."""
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
