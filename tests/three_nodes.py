"""One Ray of three nodes for several tests: a head with no CPUs and a small object store, and two nodes of one CPU.

The tests' scripts need a driver on the head. With Ray 2.52 only a driver that joined before the other nodes is sure
to be there, so one process stays connected and runs the scripts in turn.
"""

import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
import traceback

from nodes import join_new_nodes
from support import ROOT

HEAD = {"num_cpus": 0, "object_store_memory": 80_000_000}
# Ray gives a node up after five failed health checks, 3 s apart. A killed node fails each at once, and a busy one
# still has 10 s to answer.
QUICK_CHECKS = {"RAY_health_check_period_ms": "300"}


class ThreeNodes:
    def __enter__(self):
        path = os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")])
        self._driver = subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return self

    def __exit__(self, *_):
        try:
            self._driver.communicate(timeout=60)
        finally:
            self._driver.kill()

    def run(self, script, folder):
        """Runs a file as the main script, in that folder and with `nodes` defined. Returns the lines that it prints."""
        print(json.dumps([str(script), str(folder)]), file=self._driver.stdin, flush=True)
        answer = self._driver.stdout.readline()
        assert answer, "the driver has died: see its standard error"
        printed, error = json.loads(answer)
        assert not error, error
        return printed.splitlines()


def _drive():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints too
    nodes = join_new_nodes(HEAD, store=500_000_000, environment=QUICK_CHECKS)
    for line in sys.stdin:
        script, folder = json.loads(line)
        while len(nodes.ids) < 3:  # at first, and after a script has killed one
            nodes.add(1)
        os.chdir(folder)
        sys.path[0] = os.path.dirname(script)
        error = None
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                runpy.run_path(script, {"nodes": nodes}, "__main__")
            except Exception:
                error = traceback.format_exc()
        print(json.dumps([printed.getvalue(), error]), file=answers, flush=True)


if __name__ == "__main__":
    _drive()
