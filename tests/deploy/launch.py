"""A laptop that runs the shipped on-premises file on a head and three worker hosts."""

import shlex
import time

import yaml
from deploy.hosts import Host, Network
from deploy.install import check_out, preinstall
from support import ROOT

FILE = "cluster/on-premises.yaml"


def until(condition, what, timeout=120):
    """The seconds that it took for `condition` to hold."""
    start = time.monotonic()
    while not condition():
        assert time.monotonic() < start + timeout, f"waited {timeout} s in vain for {what}"
        time.sleep(0.25)
    return time.monotonic() - start


class Site:
    def __init__(self, folder):
        config = yaml.safe_load((ROOT / FILE).read_text())
        workers = {f"worker{i}": address for i, address in enumerate(config["provider"]["worker_ips"])}
        addresses = {"laptop": "192.0.2.1", "head": config["provider"]["head_ip"], **workers}
        self.network = Network(folder, addresses)
        self.laptop, *self.nodes = (Host(self.network, name) for name in addresses)
        self.head, *self.workers = self.nodes

        check_out(self.laptop.home)
        config["auth"]["ssh_user"] = "root"
        (self.laptop.home / FILE).write_text(yaml.safe_dump(config))
        preinstall(self.laptop, "venv", ["coded-exec"])
        pins = (ROOT / "cluster/requirements.txt").read_text().splitlines()
        for node in self.nodes:
            preinstall(node, "coded-exec/venv", ["coded-exec[workloads]", *(p for p in pins if p[0] != "#")])

    def ray(self, command, *arguments):
        return self.laptop.run(shlex.join(["venv/bin/ray", command, FILE, *arguments]), timeout=240)

    def close(self):
        self.network.stop()
        for host in (self.laptop, *self.nodes):
            host.process.communicate()
