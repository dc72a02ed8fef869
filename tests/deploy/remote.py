"""The tests' end of driver.py."""

import itertools
import json
import shutil
import subprocess
import threading
from concurrent.futures import Future
from pathlib import Path

from deploy.hosts import ENVIRONMENT

TRANSPORTS = ("direct", "ray")


class DriverError(Exception):
    """The driver's exception, as "Type: message"."""


class Driver:
    def __init__(self, head):
        shutil.copy(Path(__file__).with_name("driver.py"), head.home)
        self.process = subprocess.Popen(
            head.shell("exec python driver.py 2>>driver.log"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=ENVIRONMENT,
            text=True,
            bufsize=1,
        )
        self._log, self._calls, self._numbers = head.home / "driver.log", {}, itertools.count()
        threading.Thread(target=self._listen, daemon=True).start()

    def start(self, session, method, *arguments, **options):
        number = next(self._numbers)
        future = self._calls[number] = Future()
        call = {"number": number, "session": session, "method": method, "arguments": arguments}
        print(json.dumps({**call, "options": options}), file=self.process.stdin)
        return future

    def call(self, *arguments, **options):
        return self.start(*arguments, **options).result()

    def start_both(self, *arguments, **options):
        return {transport: self.start(transport, *arguments, **options) for transport in TRANSPORTS}

    def both(self, *arguments, **options):
        return results(self.start_both(*arguments, **options))

    def _listen(self):
        for answer in map(json.loads, self.process.stdout):
            future = self._calls.pop(answer["number"])
            if "error" in answer:
                future.set_exception(DriverError(answer["error"]))
            else:
                future.set_result(answer["value"])
        for future in self._calls.values():
            future.set_exception(DriverError(f"the driver ended:\n{self._log.read_text()[-3000:]}"))


def results(futures):
    return {transport: future.result() for transport, future in futures.items()}
