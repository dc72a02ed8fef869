"""Sums, products and training across hosts with slow links, against gloo. It needs root: see docs/performance.md.

Usage: network.py [CASE...]
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import psutil
from network_host import VALUE_BYTES, WIDTH
from rows import at_most, duration, faster, show

HERE = Path(__file__).parent.resolve()
sys.path.insert(0, str(HERE.parent / "tests"))
from deploy.hosts import ENVIRONMENT, SHARED, Host, Network  # noqa: E402

HOSTS, RATE, SLOW_RATE, MOMENTS = 8, "100mbit", "10mbit", 20
# One machine forwards every host's packets. At 1,500 bytes that takes most of two cores, so they are jumbo frames.
MTU = int(os.environ.get("MTU", "9000"))
ADDRESSES = {
    f"host{number}": f"10.77.0.{10 + number}" for number in range(HOSTS + 1)
}  # The first is the master's.
VARIABLES = f"export PYTHONPATH={HERE.parent / 'src'}:{HERE} BENCH_INTERFACE=eth0 RAY_worker_niceness=0 "
VARIABLES += f"RAY_AUTH_MODE=token RAY_AUTH_TOKEN={secrets.token_hex(32)};"


class Program:
    """A script of this folder that runs on a host."""

    def __init__(self, stack, host, script, *arguments):
        command = f"{VARIABLES} exec {sys.executable} {HERE / script} {' '.join(map(str, arguments))}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(host.shell(command), env=ENVIRONMENT, **pipes)
        stack.callback(self.process.stdin.close)

    def tell(self, message):
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def line(self):
        return self.process.stdout.readline() or sys.exit(
            "a program on a host has ended: see the error above"
        )

    def answer(self):
        return json.loads(self.line())

    def __call__(self, *command):
        self.tell(command)
        return self.answer()


class Bench:
    def __init__(self, stack):
        network = Network(Path(stack.enter_context(tempfile.TemporaryDirectory())), ADDRESSES, [HERE.parent])
        stack.callback(network.stop)
        self.hosts, ray = {}, f"{VARIABLES} {Path(sys.executable).with_name('ray')} start"
        for name, address in ADDRESSES.items():  # One at a time, since a start takes both cores.
            head = next(iter(ADDRESSES.values()))
            role = (
                f"--address {head}:6379 --num-cpus 1"
                if self.hosts
                else "--head --num-cpus 0 --include-dashboard 0"
            )
            self.hosts[address] = host = Host(network, name)
            host.run(f"ip link set eth0 mtu {MTU}"), network.run(f"ip link set {name} mtu {MTU}")
            host.run(f"{ray} {role} --node-ip-address {address} --object-store-memory 200000000")
            host.throttle(RATE)
        self.master, *self.workers = self.hosts.values()
        Program(stack, self.workers[0], "network_host.py", "receive").answer()
        self.transfer = median(
            Program(stack, self.master, "network_host.py", "send", self.workers[0].address).answer()
        )
        self.driver = Program(stack, self.master, "network_host.py", "driver")

    @contextlib.contextmanager
    def cluster(self, hosts):
        """Gives each worker's host."""
        addresses = self.driver("open", hosts)
        assert len(set(addresses)) == hosts, addresses
        self.steps(3)
        yield [self.hosts[address] for address in addresses]
        self.driver("close")

    def steps(self, count):
        return self.driver("steps", count, self.transfer)


@contextlib.contextmanager
def paused(host):
    processes = host.init.children(recursive=True)
    try:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.resume()


def quiet(bench):
    with bench.cluster(HOSTS // 2):
        fewer = median(bench.steps(10))
    with bench.cluster(HOSTS), contextlib.ExitStack() as stack:
        ranks = [
            Program(stack, host, "network_host.py", "all_reduce", f"{SHARED}/all-reduce", HOSTS, rank)
            for rank, host in enumerate(bench.workers)
        ]

        def gloo(count):
            for rank in ranks:
                rank.tell([count, bench.transfer])
            return [rank.answer() for rank in ranks][0][-1]  # noqa: RUF015 (Every rank's answer must be read.)

        gloo(2)
        before = bench.driver("traffic")
        ours, theirs = map(median, zip(*[(*bench.steps(1), gloo(2)) for _ in range(10)], strict=True))
        moved = [
            (now - then) / 10 / VALUE_BYTES for now, then in zip(bench.driver("traffic"), before, strict=True)
        ]
        yield at_most("a quiet step", ours, theirs, "gloo", 1.25)
        yield at_most(f"{HOSTS} hosts", ours, fewer, f"{HOSTS // 2} hosts", 1.1)
        yield (
            "payload on the master's link",
            "{:.3f} values out, {:.3f} in".format(*moved),
            "≤ 1.05",
            max(moved) <= 1.05,
        )
        bench.driver("star", True)
        yield faster("a quiet step", ours, min(bench.steps(2)), "the star", 4)
        bench.driver("star", False)
        yield at_most(
            "a product with an x of 4 MB",
            median(bench.driver("products", 10)),
            bench.transfer,
            "a transfer",
            1.3,
        )


def pauses(bench):
    """A pause lasts until the step after the one that it hit has ended, and the slower of the two counts."""
    with bench.cluster(HOSTS) as hosts:
        usual, hit = min(bench.steps(5)), []  # The least, so that noise here cannot flatter the ratio.
        for moment in range(MOMENTS):
            bench.driver.tell(["steps", 2, bench.transfer])
            time.sleep(usual * (moment + 0.5) / MOMENTS)
            with paused(hosts[3 * moment % HOSTS]):
                hit.append(max(bench.driver.answer()))
            bench.steps(1)
        print("# paused:", *(f"{each / usual:.2f}" for each in hit), file=sys.stderr)
        yield at_most("one host paused, mean", mean(hit), usual, "a quiet step", 1.6)
        yield at_most("one host paused, worst", max(hit), usual, "a quiet step", 2.2)


def slow_link(bench):
    for case, target in ("each way", 1.7), ("outwards only", None):
        with bench.cluster(HOSTS) as hosts:
            usual = median(bench.steps(3))
            hosts[2].throttle(SLOW_RATE, inwards=bool(target))
            times = bench.steps(16)
            hosts[2].throttle(RATE)
        print(f"# slow {case}:", *(f"{each / usual:.2f}" for each in times), file=sys.stderr)
        yield at_most(f"one link at a tenth, {case}", mean(times), usual, "a quiet step", target)


def training(bench):
    with bench.cluster(4) as hosts, contextlib.ExitStack() as stack:
        ranks = [
            Program(stack, host, "training_task.py", f"{SHARED}/ddp", WIDTH, len(hosts), rank)
            for rank, host in enumerate(hosts)
        ]

        def ddp(count):
            for rank in ranks:
                rank.tell(count)
            return [[*map(float, rank.line().split())] for rank in ranks][0]  # noqa: RUF015

        ddp(3), bench.driver("train", 3)
        pairs = [(bench.driver("train", 1)[0], ddp(2)[1]) for _ in range(10)]
        yield at_most("DataParallel on 4 hosts", *map(median, zip(*pairs, strict=True)), "DDP", 1.5)
        hosts[2].throttle(SLOW_RATE)
        ours, theirs = bench.driver("train", 16), ddp(2)
        hosts[2].throttle(RATE)
        print("# training, slow:", *(f"{each:.2f}" for each in ours), file=sys.stderr)
        yield faster("DataParallel with one slow link", mean(ours), mean(theirs), "DDP", 3)


def dead(bench):
    """This comes last, since the host stays off."""
    with bench.cluster(HOSTS) as hosts:
        usual = median(bench.steps(3))
        hosts[2].power_off()
        times = bench.steps(8)
    print("# dead:", *(f"{each / usual:.2f}" for each in times), file=sys.stderr)
    yield at_most("one host dead", mean(times), usual, "a quiet step", 1.5)


CASES = {case.__name__: case for case in (quiet, pauses, slow_link, training, dead)}

if __name__ == "__main__":
    if os.geteuid() or set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"this needs root, and its cases are {', '.join(CASES)}.")
    with contextlib.ExitStack() as outer:
        shaped = Bench(outer)
        rate = f"{8 * VALUE_BYTES / shaped.transfer / 1e6:.1f} Mbit/s, or {duration(shaped.transfer)} a value"
        show([("a bare socket", rate, "", True)])
        for chosen in sys.argv[1:] or CASES:
            show(CASES[chosen](shaped))
