"""Starts a Ray that keeps to loopback, and ends it. No other file may touch Ray's private modules."""

import contextlib
import importlib
import ipaddress
import logging
import os
import re
import secrets
import shutil
import site
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import ray

from ..errors import CodedExecError
from ..memory import free_memory, total_memory
from .process_state import environment, setting
from .worker_setup import REAL_HOME, THREAD_COUNTS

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
    "RAY_agent_register_timeout_ms": "300000",  # or a runtime_env ends the node if its agent is 30 s late
}
# Ray's settings that name a server, or that describe another cluster, its node or its job. Matched to NAME=value.
_FOREIGN = re.compile(
    r"RAY_(\w*(ADDR|HOST|_URL|ENDPOINT|PROXY|REDIS|EXPORT|PROMETHEUS|GRAFANA|HOOK|K8S|KUBERAY|CLOUD|LEADER)"
    r"|(JOB|NODE|OVERRIDE|GCS_STORAGE|EXTERNAL_STORAGE|GCS_SERVER_PORT=|AUTH_TOKEN_PATH|NAMESPACE)|\w*=.*://)",
    re.IGNORECASE | re.DOTALL,
)
# Without this file in its home, Ray's usage reporter asks the cloud metadata addresses which cloud it is on.
# We leave the reporter out, but a later Ray may start it by another way.
_BOOTSTRAP = "ray_bootstrap_config.yaml"
# That is decided in another process, so all that can be checked beforehand is that its source still reads so.
_RELIED_ON = {
    "dashboard/modules/usage_stats/usage_stats_head.py": [f"~/{_BOOTSTRAP}", "usage_stats_enabled"],
    "_common/usage/usage_lib.py": ["except FileNotFoundError", "RAY_USAGE_STATS_REPORT_URL"],
}
_LONGEST_FOLDER = 32  # bytes. A socket's path may have 103, and Ray adds about 70.
_MIN_MEMORY = 350e6
_MAX_ON_DISK = 10**10  # Ray refuses a larger store outside /dev/shm


@contextlib.contextmanager
def private_ray(init: Callable[..., None], shutdown: Callable[[], None]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        store = _store_bytes()
        tuning = {name: value for name, value in _TUNING.items() if name not in os.environ}
        foreign = [name for name, value in os.environ.items() if _FOREIGN.match(f"{name}={value}")]
        # Ray's processes get these, and the user's own subprocesses do not.
        inherited = dict.fromkeys({*foreign, *THREAD_COUNTS} - set(_PRIVATE)) | _folders(undo)
        with _understood():
            undo.callback(reread := _rereader())
        undo.enter_context(environment({**tuning, **_PRIVATE, "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        with environment(inherited):
            with _understood():
                reread()
                _confine(undo)
                _pare(undo)
            before = set(psutil.Process().children())
            started: list[psutil.Process] = []
            undo.callback(_end, started, shutdown)
            try:
                init(address="local", include_dashboard=False, object_store_memory=store)
            except Exception as error:
                raise CodedExecError(f"Ray did not start on this machine: {error}") from error
            finally:
                started.extend(set(psutil.Process().children()) - before)
        yield


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError, OSError, ValueError) as error:
        raise CodedExecError(
            f"Ray {ray.__version__} has changed in a way that coded-exec does not know ({error}), so a private "
            "Ray might not keep to this machine, and none was started. Upgrade coded-exec, install an older Ray, "
            "or start Ray yourself, with ray.init() or `ray start`, and join that."
        ) from error


def _rereader() -> Callable[[], None]:
    """Ray reads some settings when it is imported, which may have been long before."""
    core = importlib.import_module("ray._raylet")
    forget_token, configure = core.AuthenticationTokenLoader.instance().reset_cache, core.Config.initialize

    def reread() -> None:
        forget_token()
        configure("")

    return reread


def _confine(undo: contextlib.ExitStack) -> None:
    constants = importlib.import_module("ray._private.ray_constants")
    undo.enter_context(setting(constants, "ENABLE_RAY_CLUSTER", False))
    # Under `uv run`, Ray would copy the working directory and build a second environment.
    undo.enter_context(setting(constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
    # Ray prints a paragraph on standard output for each worker that dies, and for having more workers than
    # cores. Both are routine here. What workers print themselves takes another way, and still shows.
    undo.enter_context(
        setting(importlib.import_module("ray._private.worker"), "print_to_stdstream", _log_notice)
    )
    for name, phrases in _RELIED_ON.items():
        source = Path(ray.__file__).parent.joinpath(name).read_text("utf-8")
        if missing := [phrase for phrase in phrases if phrase not in source]:
            raise ValueError(f"{name} no longer has {missing[0]!r}")
    if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
        raise ValueError(f"it would listen on {address}")


def _log_notice(notice: dict[str, Any], ignore_prefix: bool = False) -> None:
    logging.getLogger("coded_exec").info("Ray: %s", " ".join(notice["lines"]))


def _pare(undo: contextlib.ExitStack) -> None:
    """Leaves out the autoscaler, and the dashboard's process, which with no dashboard only reports on usage."""
    node_class = importlib.import_module("ray._private.node").Node
    for name in "start_monitor", "start_api_server":
        undo.enter_context(setting(node_class, name, lambda *_, **__: None))
    if os.environ["RAY_enable_metrics_collection"] == "0":  # noqa: SIM112
        undo.enter_context(agents_may_be_late())


def agents_may_be_late() -> contextlib.AbstractContextManager[None]:
    """Nodes that start in this block do not wait for their agents, and export no metrics.

    A node aborts unless its agents report their ports within 15 s, and no setting lifts that limit. On a busy
    machine or a slow disk their imports take longer, so we settle the ports beforehand.
    """
    report = getattr(importlib.import_module("ray._raylet"), "persist_port", None)
    if report is None:  # an older Ray, which does not wait
        return contextlib.nullcontext()
    node_class = importlib.import_module("ray._private.node").Node
    usual = node_class.start_raylet

    def start_raylet(node: Any, *arguments: Any, **options: Any) -> None:
        node._ray_params.update(runtime_env_agent_port=reserved_port())
        for name in "metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port":
            port = getattr(node._ray_params, name) or -1  # Ray's mark for a service that is not in use
            report(node.get_session_dir_path(), node.node_id, name, port)
        usual(node, *arguments, **options)

    return setting(node_class, "start_raylet", start_raylet)


def reserved_port() -> int:
    """A port left in TIME_WAIT. For a minute, the system gives it only to a server that asks for it by number."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()  # the side that closes first is the one that waits
        return server.getsockname()[1]


def _folders(undo: contextlib.ExitStack) -> dict[str, str]:
    """A home for Ray alone, with the ways back to what workers need of the real one."""

    def temporary(parent: str | None = None) -> str:
        return undo.enter_context(
            tempfile.TemporaryDirectory(prefix="coded-exec-", dir=parent, ignore_cleanup_errors=True)
        )

    folders = {
        "HOME": temporary(),
        REAL_HOME: os.path.expanduser("~"),
        "PYTHONUSERBASE": site.getuserbase(),
        # Numba keeps the kernels here if the package is read-only.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
    }
    Path(folders["HOME"], _BOOTSTRAP).write_text("provider: {type: local}\n")
    wanted = os.path.abspath(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp")
    if len(os.fsencode(wanted)) <= _LONGEST_FOLDER:
        return folders
    # A short link, so that logs and spilled objects still go where the user has room for them.
    for parent in ("/tmp", "/var/tmp", "/dev/shm"):
        with contextlib.suppress(OSError):
            os.makedirs(wanted, exist_ok=True)
            os.symlink(wanted, link := os.path.join(temporary(parent), "t"))
            return folders | {"RAY_TMPDIR": link}
    raise CodedExecError(
        f"Ray cannot keep its sockets under {wanted}. Set RAY_TMPDIR to a folder that you may write to, with a "
        f"path of at most {_LONGEST_FOLDER} characters."
    )


def _store_bytes() -> int | None:
    """Shards live in the object store, so it gets more than Ray's 30%. Its pages cost nothing until used."""
    total, free = total_memory(), free_memory()
    if free < _MIN_MEMORY:
        raise CodedExecError(
            f"Ray needs more than the {free / 1e6:,.0f} MB of memory that are free, of {total / 1e6:,.0f} MB. "
            "Free some, raise the container's limit, or join a cluster (address=)."
        )
    if not os.path.isdir("/dev/shm"):
        return None
    shared = shutil.disk_usage("/dev/shm").free
    store = int(max(min(0.6 * total, 0.7 * free, 0.9 * shared), min(0.3 * free, _MAX_ON_DISK)))
    if store > shared:
        warnings.warn(
            f"/dev/shm has only {shared / 1e6:,.0f} MB free, so Ray keeps the shards in a file on disk, which can "
            f"be slow. Give it {store / 1e9 + 0.1:.1f} GB or more, as with `docker run --shm-size`.",
            stacklevel=1,
        )
    return store


def _end(started: list[psutil.Process], shutdown: Callable[[], None]) -> None:
    """Ray's own shutdown leaves agents and paused workers behind, so its whole process tree is ended."""
    tree = list(started)
    for process in started:
        with contextlib.suppress(psutil.Error):
            tree += process.children(recursive=True)
    try:
        shutdown()
    finally:
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(started, timeout=2)
