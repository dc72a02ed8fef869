"""Starts a private Ray, which listens only on loopback and contacts nothing outside this machine, and ends it.

Ray has no public option for that. So this file sets environment variables and patches Ray's private modules, and
undoes both afterwards. No other file may touch those modules. If a version of Ray lacks something that is relied on
here, no Ray is started. The functions at the end are here only because they read such modules too.
"""

import contextlib
import functools
import importlib
import ipaddress
import logging
import os
import re
import secrets
import shutil
import site
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import ray

from ..errors import CodedExecError
from ..memory import free_memory, total_memory
from .output import SOCKET_VARIABLE, output_copied
from .process_state import environment, setting
from .reaper import SHELL, reaper
from .worker_setup import REAL_HOME, THREAD_COUNTS

# Unless this is 1, Ray refuses a store of over 2 GiB on macOS, where it reports that larger ones are slower.
_LARGE_MAC_STORE = "RAY_ENABLE_MAC_LARGE_OBJECT_STORE"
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
    _LARGE_MAC_STORE: "1",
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
def private_ray(
    init: Callable[..., None], shutdown: Callable[[], None], variables: Mapping[str, str]
) -> Iterator[None]:
    """Runs a private Ray until the block ends. `init` and `shutdown` wrap Ray's functions of those names.

    All its processes start with the environment variables in `variables`.
    """
    with contextlib.ExitStack() as undo:
        store = _store_bytes()
        tuning = {name: value for name, value in _DEFAULT_SETTINGS.items() if name not in os.environ}
        foreign = [name for name, value in os.environ.items() if _FOREIGN_SETTINGS.match(f"{name}={value}")]
        # These apply only while Ray starts, so that its processes inherit them and the user's subprocesses do not.
        # None unsets a variable.
        inherited = dict.fromkeys({*foreign, *THREAD_COUNTS} - set(_PRIVACY_SETTINGS)) | _make_home(undo)
        inherited |= {**variables, "PYTHONUNBUFFERED": "1"}  # Python then turns off C's buffering too.
        undo.enter_context(output_copied(str(inherited[SOCKET_VARIABLE])))
        with _using_ray_internals():
            undo.callback(reload_settings := _settings_reloader())
        token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        undo.enter_context(environment(tuning | _PRIVACY_SETTINGS | token))
        with environment(inherited), contextlib.ExitStack() as starting:
            with _using_ray_internals():
                reload_settings()
                _confine(undo)
                _omit_services(undo)
                started, cpus = _adopt_processes(undo, starting), _usable_cpus()
            undo.callback(_shut_down, started, shutdown)
            try:
                init(address="local", include_dashboard=False, object_store_memory=store, num_cpus=cpus)
            except Exception as error:
                raise CodedExecError(f"Ray did not start on this machine: {error}") from error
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
    worker = importlib.import_module("ray._private.worker")
    undo.enter_context(
        setting(worker, "print_to_stdstream", functools.partial(_route, worker.print_to_stdstream))
    )
    for name, phrases in _EXPECTED_SOURCE.items():
        source = Path(ray.__file__).parent.joinpath(name).read_text("utf-8")
        if missing := [phrase for phrase in phrases if phrase not in source]:
            raise ValueError(f"{name} no longer has {missing[0]!r}")
    if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
        raise ValueError(f"it would listen on {address}")


def _route(show: Callable[..., None], output: dict[str, Any], ignore_prefix: bool = False) -> None:
    """Lets Ray show what its plain tasks print, but logs its own notices, which have a name in place of a pid.

    There is a paragraph for each worker that dies, and for having more workers than cores. Both are routine here.
    """
    if str(output.get("pid")).isdigit():
        show(output, ignore_prefix)
    else:
        logging.getLogger("coded_exec").info("Ray: %s", " ".join(output["lines"]))


def _adopt_processes(undo: contextlib.ExitStack, starting: contextlib.ExitStack) -> list[psutil.Process]:
    """Returns a list that gets each process that Ray starts until `starting` is closed.

    Those processes are watched by our reaper, and not by Ray's means, except on a system that has no shell.
    """
    services = importlib.import_module("ray._private.services")
    original, started, watch = services.ConsolePopen, [], None
    if os.access(SHELL, os.X_OK):
        utilities = importlib.import_module("ray._private.utils")
        node_class = importlib.import_module("ray._private.node").Node
        starting.enter_context(setting(utilities, "detect_fate_sharing_support", lambda: False))
        starting.enter_context(setting(node_class, "start_reaper_process", lambda _: None))
        watch = undo.enter_context(reaper())

    def start(*arguments: object, **options: object) -> object:
        # Each leads a process group, so that the reaper also reaches the raylet's agents, which would linger.
        process = original(*arguments, **options, start_new_session=watch is not None)
        if watch:
            watch(process.pid)
        started.append(psutil.Process(process.pid))
        return process

    starting.enter_context(setting(services, "ConsolePopen", start))
    return started


def _usable_cpus() -> int:
    """Ray's own count allows for a container's quota, but not for the affinity that taskset or Slurm sets."""
    count = importlib.import_module("ray._private.utils").get_num_cpus(override_docker_cpu_warning=True)
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    return max(1, int(count))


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

    Others among them point back to what workers need from the user's real home, and say where sockets go.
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
    wanted = _ray_tmpdir()
    too_long = len(os.fsencode(wanted)) > _MAX_TMPDIR_BYTES
    for parent in ("/tmp", "/var/tmp", "/dev/shm") if too_long else (wanted, "/tmp"):
        with contextlib.suppress(OSError):
            os.makedirs(wanted, exist_ok=True)
            short = temporary(parent)
            if too_long:
                # Give Ray a short link, so that logs and spilled objects still go where the user has room for them.
                os.symlink(wanted, link := os.path.join(short, "t"))
                variables["RAY_TMPDIR"] = link
            return variables | {SOCKET_VARIABLE: os.path.join(short, "output")}
    raise CodedExecError(
        f"Ray cannot keep its sockets under {wanted}. Set RAY_TMPDIR to a folder that you may write to, with a "
        f"path of at most {_MAX_TMPDIR_BYTES} characters."
    )


def _ray_tmpdir() -> str:
    return os.path.abspath(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp")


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
    wanted = min(0.6 * total, 0.7 * free)
    if sys.platform == "darwin":  # The store is a mapped file in Ray's temporary folder.
        if os.environ.get(_LARGE_MAC_STORE, "1") != "1":
            return None
        disk = shutil.disk_usage(_ray_tmpdir() if os.path.isdir(_ray_tmpdir()) else "/tmp").free
        return int(min(wanted, 0.9 * disk))
    if not os.path.isdir("/dev/shm"):
        return None
    shared = shutil.disk_usage("/dev/shm").free
    in_memory = min(wanted, 0.9 * shared)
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


@functools.cache
def device_variables() -> frozenset[str]:
    """The environment variables by which Ray gives a process its devices, as far as this version of Ray tells."""
    names = set()
    with contextlib.suppress(Exception):
        for manager in importlib.import_module("ray._private.accelerators").get_all_accelerator_managers():
            with contextlib.suppress(Exception):
                names.add(manager.get_visible_accelerator_ids_env_var())
    return frozenset(names)


def logs_folder() -> str:
    """Where Ray keeps a file for each worker process of this node. It raises if this version of Ray does not tell."""
    return importlib.import_module("ray._private.worker").global_worker.node.get_logs_dir_path()


def draining_nodes() -> frozenset[str]:
    """The ids of the nodes that Ray expects to lose. If this version of Ray does not tell, there are none."""
    try:
        return frozenset(importlib.import_module("ray._private.state").state.get_draining_nodes())
    except Exception:
        return frozenset()
