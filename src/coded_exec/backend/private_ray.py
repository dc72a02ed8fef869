"""Starts a private Ray, which listens only on loopback and contacts nothing outside this machine, and ends it.

Ray has no public option for that. So this file sets environment variables and patches Ray's private modules, and
undoes both afterwards. No other file may touch those modules. If a version of Ray lacks something that is relied on
here, no Ray is started.
"""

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

# These are always set. Otherwise Ray binds the host's address, sends usage reports and writes a token to ~/.ray.
_PRIVACY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_AUTH_MODE": "token",
}
# These are set unless the user has set them.
_DEFAULT_SETTINGS = {
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any other process makes a straggler of a worker.
    "RAY_enable_metrics_collection": "0",  # With no dashboard, nothing reads metrics or task events.
    "RAY_task_events_report_interval_ms": "0",
    # By default, a runtime_env ends the node if the node's agent is 30 s late.
    "RAY_agent_register_timeout_ms": "300000",
}
# These are hidden from the private Ray: variables that name a server, or that describe another cluster, its node or
# its job. The pattern is matched against NAME=value.
_FOREIGN_SETTINGS = re.compile(
    r"RAY_(\w*(ADDR|HOST|_URL|ENDPOINT|PROXY|REDIS|EXPORT|PROMETHEUS|GRAFANA|HOOK|K8S|KUBERAY|CLOUD|LEADER)"
    r"|(JOB|NODE|OVERRIDE|GCS_STORAGE|EXTERNAL_STORAGE|GCS_SERVER_PORT=|AUTH_TOKEN_PATH|NAMESPACE)|\w*=.*://)",
    re.IGNORECASE | re.DOTALL,
)
# Without this file in its home, Ray's usage reporter asks the cloud metadata addresses which cloud it is on.
# We leave the reporter out, but a later Ray may start it by another way.
_BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
# The reporter runs in another process, so its behaviour cannot be tested beforehand. Instead we check that these
# files of Ray's still contain these phrases.
_EXPECTED_SOURCE = {
    "dashboard/modules/usage_stats/usage_stats_head.py": [f"~/{_BOOTSTRAP_FILE}", "usage_stats_enabled"],
    "_common/usage/usage_lib.py": ["except FileNotFoundError", "RAY_USAGE_STATS_REPORT_URL"],
}
_MAX_TMPDIR_BYTES = 32  # A socket's path may have 103 bytes, and Ray adds about 70 to its temporary folder's.
_MIN_FREE_BYTES = 350e6  # With less memory free than this, Ray is not started.
_MAX_DISK_STORE_BYTES = 10**10  # Ray refuses a larger object store outside /dev/shm.


@contextlib.contextmanager
def private_ray(init: Callable[..., None], shutdown: Callable[[], None]) -> Iterator[None]:
    """Runs a private Ray until the block ends. `init` and `shutdown` wrap Ray's functions of those names."""
    with contextlib.ExitStack() as undo:
        store = _store_bytes()
        tuning = {name: value for name, value in _DEFAULT_SETTINGS.items() if name not in os.environ}
        foreign = [name for name, value in os.environ.items() if _FOREIGN_SETTINGS.match(f"{name}={value}")]
        # These apply only while Ray starts, so that its processes inherit them and the user's subprocesses do not.
        # None unsets a variable.
        inherited = dict.fromkeys({*foreign, *THREAD_COUNTS} - set(_PRIVACY_SETTINGS)) | _make_home(undo)
        with _using_ray_internals():
            undo.callback(reload_settings := _settings_reloader())
        token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        undo.enter_context(environment(tuning | _PRIVACY_SETTINGS | token))
        with environment(inherited):
            with _using_ray_internals():
                reload_settings()
                _confine(undo)
                _omit_services(undo)
            before = set(psutil.Process().children())
            started: list[psutil.Process] = []
            undo.callback(_shut_down, started, shutdown)
            try:
                init(address="local", include_dashboard=False, object_store_memory=store)
            except Exception as error:
                raise CodedExecError(f"Ray did not start on this machine: {error}") from error
            finally:
                started.extend(set(psutil.Process().children()) - before)
        yield


@contextlib.contextmanager
def _using_ray_internals() -> Iterator[None]:
    """Treats an error in the block as a sign that Ray's internals have changed, and says so."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, OSError, ValueError) as error:
        raise CodedExecError(
            f"Ray {ray.__version__} has changed in a way that coded-exec does not know ({error}), so a private "
            "Ray might not keep to this machine, and none was started. Upgrade coded-exec, install an older Ray, "
            "or start Ray yourself, with ray.init() or `ray start`, and join that."
        ) from error


def _settings_reloader() -> Callable[[], None]:
    """Returns a function that makes Ray read its settings again. It reads some on import, which was before ours."""
    core = importlib.import_module("ray._raylet")
    forget_token, configure = core.AuthenticationTokenLoader.instance().reset_cache, core.Config.initialize

    def reload_settings() -> None:
        forget_token()
        configure("")

    return reload_settings


def _confine(undo: contextlib.ExitStack) -> None:
    """Patches Ray for private use, and checks that it will keep to loopback."""
    constants = importlib.import_module("ray._private.ray_constants")
    # With this off, Ray takes the loopback address for the node's own.
    undo.enter_context(setting(constants, "ENABLE_RAY_CLUSTER", False))
    # Under `uv run`, Ray would copy the working directory and build a second environment.
    undo.enter_context(setting(constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
    # Ray prints a paragraph on standard output for each worker that dies, and for having more workers than
    # cores. Both are routine here. What workers print themselves takes another way, and still shows.
    worker = importlib.import_module("ray._private.worker")
    undo.enter_context(setting(worker, "print_to_stdstream", _log_notice))
    for name, phrases in _EXPECTED_SOURCE.items():
        source = Path(ray.__file__).parent.joinpath(name).read_text("utf-8")
        if missing := [phrase for phrase in phrases if phrase not in source]:
            raise ValueError(f"{name} no longer has {missing[0]!r}")
    if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
        raise ValueError(f"it would listen on {address}")


def _log_notice(notice: dict[str, list[str]], ignore_prefix: bool = False) -> None:
    logging.getLogger("coded_exec").info("Ray: %s", " ".join(notice["lines"]))


def _omit_services(undo: contextlib.ExitStack) -> None:
    """Keeps Ray from starting the autoscaler, and the API server, whose only use here would be to report usage."""
    node_class = importlib.import_module("ray._private.node").Node
    for name in "start_monitor", "start_api_server":
        undo.enter_context(setting(node_class, name, lambda *_, **__: None))
    if os.environ["RAY_enable_metrics_collection"] == "0":  # noqa: SIM112
        undo.enter_context(agents_may_be_late())


def agents_may_be_late() -> contextlib.AbstractContextManager[None]:
    """Nodes that start in this block do not wait for their agents, and export no metrics.

    A node aborts unless its agents report their ports within 15 s, and no setting lifts that limit. On a busy
    machine or a slow disk their imports take longer, so we choose the ports and report them beforehand.
    """
    report = getattr(importlib.import_module("ray._raylet"), "persist_port", None)
    if report is None:  # This is an older Ray, which does not wait.
        return contextlib.nullcontext()
    node_class = importlib.import_module("ray._private.node").Node
    original = node_class.start_raylet

    def start_raylet(node: Any, *arguments: object, **options: object) -> None:
        node._ray_params.update(runtime_env_agent_port=reserved_port())
        for name in "metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port":
            port = getattr(node._ray_params, name) or -1  # Ray's mark for a service that is not in use
            report(node.get_session_dir_path(), node.node_id, name, port)
        original(node, *arguments, **options)

    return setting(node_class, "start_raylet", start_raylet)


def reserved_port() -> int:
    """Returns a free port that the system will not hand out to anyone else in the next minute.

    The port is left in TIME_WAIT, so only a server that asks for it by number can bind it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()  # The side that closes first is the one that goes into TIME_WAIT.
        return server.getsockname()[1]


def _make_home(undo: contextlib.ExitStack) -> dict[str, str]:
    """Makes a temporary home for Ray, and returns the variables that point to it.

    Others among them point back to what workers need from the user's real home.
    """

    def temporary(parent: str | None = None) -> str:
        folder = tempfile.TemporaryDirectory(prefix="coded-exec-", dir=parent, ignore_cleanup_errors=True)
        return undo.enter_context(folder)

    variables = {
        "HOME": temporary(),
        REAL_HOME: os.path.expanduser("~"),
        "PYTHONUSERBASE": site.getuserbase(),
        # Numba caches our compiled kernels here if the package is read-only.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
    }
    Path(variables["HOME"], _BOOTSTRAP_FILE).write_text("provider: {type: local}\n")
    wanted = os.path.abspath(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp")
    if len(os.fsencode(wanted)) <= _MAX_TMPDIR_BYTES:
        return variables
    # The path is too long for Ray's sockets. Give Ray a short link to it, so that logs and spilled objects still go
    # where the user has room for them.
    for parent in ("/tmp", "/var/tmp", "/dev/shm"):
        with contextlib.suppress(OSError):
            os.makedirs(wanted, exist_ok=True)
            os.symlink(wanted, link := os.path.join(temporary(parent), "t"))
            return variables | {"RAY_TMPDIR": link}
    raise CodedExecError(
        f"Ray cannot keep its sockets under {wanted}. Set RAY_TMPDIR to a folder that you may write to, with a "
        f"path of at most {_MAX_TMPDIR_BYTES} characters."
    )


def _store_bytes() -> int | None:
    """The size for the object store, or None to leave that to Ray.

    Shards live in the store, so it gets more than Ray's default of 30% of memory. Its pages cost nothing until used.
    """
    total, free = total_memory(), free_memory()
    if free < _MIN_FREE_BYTES:
        raise CodedExecError(
            f"Ray needs more than the {free / 1e6:,.0f} MB of memory that are free, of {total / 1e6:,.0f} MB. "
            "Free some, raise the container's limit, or join a cluster (address=)."
        )
    if not os.path.isdir("/dev/shm"):
        return None
    shared = shutil.disk_usage("/dev/shm").free
    in_memory = min(0.6 * total, 0.7 * free, 0.9 * shared)
    # If /dev/shm is too small even for Ray's default size, a store of that size on disk is better than a tiny one.
    store = int(max(in_memory, min(0.3 * free, _MAX_DISK_STORE_BYTES)))
    if store > shared:
        warnings.warn(
            f"/dev/shm has only {shared / 1e6:,.0f} MB free, so Ray keeps the shards in a file on disk, which can "
            f"be slow. Give it {store / 1e9 + 0.1:.1f} GB or more, as with `docker run --shm-size`.",
            stacklevel=1,
        )
    return store


def _shut_down(started: list[psutil.Process], shutdown: Callable[[], None]) -> None:
    """Ray's own shutdown leaves agents and paused workers behind, so this also kills its whole process tree."""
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
