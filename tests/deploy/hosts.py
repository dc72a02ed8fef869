"""Hosts on one machine: each has its own network, processes, /tmp, home and sshd.

They sit on a bridge inside an outer namespace with no route out. That namespace's first process reads a
pipe from the test, so everything in it ends when the test does, however that happens.
"""

import contextlib
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

MAX_MEMORY = 10e9  # bytes that the hosts' processes may hold, besides 1 GiB of shared memory on each host
HOME = "/tmp/home"
SHARED = "/tmp/shared"
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": HOME, "USER": "root", "LANG": "C.UTF-8"}
UNSHARE = ["unshare", "--net", "--pid", "--mount", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
SSHD = f"""
HostKey {HOME}/.ssh/coded-exec
AuthorizedKeysFile {HOME}/.ssh/coded-exec.pub
PasswordAuthentication no
StrictModes no
UsePAM no
"""
BASHRC = """
export PATH=/usr/sbin:/usr/bin:/sbin:/bin PIP_NO_INDEX=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off
export RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=900000000
"""


class Namespace:
    def start(self, command):
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT, text=True
        )
        assert self.process.stdout.readline() == "up\n", f"could not run {command}"
        self.init = psutil.Process(self.process.pid)
        while self.init.name() != "bash":
            (self.init,) = self.init.children()

    def enter(self, *command):
        return [
            "nsenter",
            f"--target={self.init.pid}",
            "--net",
            "--pid",
            "--mount",
            "--uts",
            "--ipc",
            *command,
        ]

    def shell(self, script):
        return self.enter("bash", "-c", script)

    def run(self, script, timeout=120):
        done = subprocess.run(
            self.shell(script),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=ENVIRONMENT,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}"
        return done.stdout

    def stop(self):
        if self.process.poll() is None:
            self.init.parent().kill()  # unshare, which takes the namespace's processes with it
            self.process.communicate()


class Network(Namespace):
    def __init__(self, folder, addresses, in_sight=()):
        """A host has its own /tmp. Python, and the folders `in_sight`, are visible there even if they lie in ours."""
        self.in_sight = [sys.prefix, sys.base_prefix, *in_sight]
        self.folder, self.addresses = folder, addresses
        self.shared = folder / "shared"
        self.shared.mkdir()
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        self.start([*UNSHARE, "bash", "-c", "echo up; read -r"])
        self.run("ip link add switch type bridge && ip link set switch up")
        threading.Thread(target=self._bound_memory, daemon=True).start()

    def _bound_memory(self):
        """Every host believes that the whole machine is its own."""
        while self.process.poll() is None:
            held = 0
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    held += (memory := process.memory_info()).rss - memory.shared
            if held > MAX_MEMORY:
                print(f"the test hosts hold {held / 1e9:.1f} GB, and are being switched off", file=sys.stderr)
                self.stop()
            time.sleep(1)


class Host(Namespace):
    def __init__(self, network, name):
        self.network, self.name, self.address = network, name, network.addresses[name]
        self.disk = network.folder / name
        self.home = self.disk / HOME[1:]
        files = {
            "passwd": f"root:x:0:0::{HOME}:/bin/bash\nsshd:x:100:65534::/run/sshd:/usr/sbin/nologin\n",
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in network.addresses.items()),
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "resolv.conf": "nameserver 127.0.0.1\n",
            "tmp/home/.bashrc": BASHRC,
            # Without this file Ray asks the clouds' metadata addresses where it is.
            "tmp/home/ray_bootstrap_config.yaml": "provider: {type: local}\n",
            "tmp/home/.ssh/sshd_config": SSHD,
            "tmp/home/.ssh/coded-exec": (network.folder / "key").read_text(),
            "tmp/home/.ssh/coded-exec.pub": (network.folder / "key.pub").read_text(),
        }
        (self.home / ".ssh").mkdir(parents=True)
        for path, text in files.items():
            (self.disk / path).write_text(text)
            (self.disk / path).chmod(0o600)
        self.boot()

    def shell(self, script):
        return super().shell(f"cd; . ./.bashrc; {script}")

    def boot(self):
        hidden = {path for path in self.network.in_sight if Path(path).is_relative_to("/tmp")}
        script = Path(__file__).with_name("boot.sh")
        self.start(
            self.network.enter(*UNSHARE, "bash", script, self.name, self.disk, self.network.shared, *hidden)
        )
        status = Path(f"/proc/{self.init.pid}/status").read_text()
        pid = status.partition("NSpid:")[2].partition("\n")[0].split()[-2]  # as the outer namespace sees it
        mac = f"02:00:00:00:00:{int(self.address.rpartition('.')[2]):02x}"
        self.network.run(
            f"ip link add {self.name} type veth peer name eth0 address {mac} netns {pid}"
            f" && ip link set {self.name} master switch up"
        )
        self.run(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")

    def cut_off(self):
        """Packets vanish, and neither side is told."""
        self.network.run(f"ip link set {self.name} nomaster")

    def heal(self):
        self.network.run(f"ip link set {self.name} master switch")

    def power_off(self):
        """The link goes first, since a host that loses power closes no connection."""
        self.network.run(f"ip link delete {self.name}")
        self.stop()

    def throttle(self, rate, inwards=True):
        """Limit the link outwards and by default inwards too, or lift the limit if `rate` is None."""
        for side, device in ((self, "eth0"), (self.network, self.name))[: 1 + inwards]:
            limit = f"replace dev {device} root tbf rate {rate} burst 32kb latency 400ms"
            side.run(f"tc qdisc {limit if rate else f'delete dev {device} root'}")

    def received(self):
        """Bytes that have come in since the link was throttled."""
        return json.loads(self.network.run(f"tc -statistics -json qdisc show dev {self.name}"))[0]["bytes"]

    def programs(self):
        return set(self.run("ps -e -o comm=").splitlines())
