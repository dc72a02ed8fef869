"""Several Ray nodes on loopback, for tests and benchmarks.

    with loopback_nodes(0, 2, 2) as nodes:  # the CPUs of the head, and of each other node
        subprocess.run([sys.executable, "driver.py"], env=nodes.environment)

A process of their own starts them, so the caller's Ray and environment are untouched.
"""

import atexit
import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


class Nodes:
    """`address` is the head's, `ids` are the live nodes' from the head on, and `dashboard` is a URL or None."""

    def __init__(self, keeper, environment, store):
        self._keeper, self._environment, self._store = keeper, environment, store
        self._processes = {}
        self.address = self.dashboard = None

    @property
    def ids(self):
        return list(self._processes)

    @property
    def environment(self):
        """All that a driver needs. It holds RAY_ADDRESS, so `Cluster(n)` joins these nodes."""
        return self._environment | {"RAY_ADDRESS": self.address}

    def add(self, num_cpus=1, **options):
        """Starts a node and returns its id. The options are Ray's: `labels`, `resources`, `object_store_memory`."""
        options = {"num_cpus": num_cpus, "object_store_memory": self._store, **options}
        print(json.dumps(options), file=self._keeper.stdin, flush=True)
        if not (line := self._keeper.stdout.readline()):
            raise RuntimeError("a Ray node did not start: see standard error")
        node, pids, self.address, dashboard = json.loads(line)
        self.dashboard = f"http://{dashboard}" if dashboard else None
        self._processes[node] = [psutil.Process(pid) for pid in pids]
        return node

    def processes(self, node):
        """The node's processes, its workers among them."""
        return _trees(self._processes[node])

    def drain(self, node, seconds):
        """Gives notice that the node will be preempted. Ray ends it as soon as it is idle."""
        from ray._raylet import GcsClient
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline = int(1000 * (time.time() + seconds))
        GcsClient(address=self.address).drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "a test", deadline)

    def kill(self, node):
        """Ends a node without warning. Ray takes some seconds to notice."""
        _kill(_trees(self._processes.pop(node)))


@contextlib.contextmanager
def loopback_nodes(*nodes, store=200_000_000, dashboard=False, environment=None):
    """Each of `nodes` is a number of CPUs, or a dict for `Nodes.add`. Only the nodes get `environment`."""
    # Not under TMPDIR, which may be too long for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="nodes-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file in its home, a head asks the cloud metadata addresses which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        common = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_worker_niceness": "0",
            "RAY_agent_register_timeout_ms": "300000",
        }
        with subprocess.Popen(
            [sys.executable, __file__],
            env=common | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            start_new_session=True,
        ) as keeper:
            try:
                started = Nodes(keeper, common, store)
                for place, node in enumerate(nodes):
                    started.add(**_options(node), include_dashboard=dashboard and not place)
                yield started
            finally:
                _kill(_trees([psutil.Process(keeper.pid)]))


def join_new_nodes(head, **options):
    """For a script that must be the driver on the head, before it imports Ray. The nodes last until it exits.

    The script adds the other nodes afterwards, since Ray 2.52 gives a driver any of the nodes at its address.
    """
    atexit.register((stack := contextlib.ExitStack()).close)
    nodes = stack.enter_context(loopback_nodes(head, **options))
    os.environ.update(nodes.environment)
    import ray

    ray.init(nodes.address, logging_level="ERROR")
    return nodes


def _options(node):
    return node if isinstance(node, dict) else {"num_cpus": node}


def _trees(roots):
    found = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error):
            found += root.children(recursive=True)
    return found


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)


def _keep():
    """Starts a node for each line of standard input, and ends them all if the caller dies."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints too
    from ray.cluster_utils import Cluster

    from coded_exec.backend.private_ray import agents_may_be_late, reserved_port

    cluster = Cluster(shutdown_at_exit=False)
    try:
        for line in sys.stdin:
            port = reserved_port()  # given 0, Ray 2.52 cannot find a job's logs
            with agents_may_be_late():
                node = cluster.add_node(
                    **json.loads(line), no_monitor=True, dashboard_port=0, dashboard_agent_listen_port=port
                )
            pids = [info.process.pid for infos in node.all_processes.values() for info in infos]
            answer = node.node_id, pids, cluster.address, cluster.webui_url
            print(json.dumps(answer), file=answers, flush=True)
    finally:
        _kill(psutil.Process().children(recursive=True))


if __name__ == "__main__":
    _keep()
