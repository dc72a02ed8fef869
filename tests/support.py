"""What several test files share."""

import contextlib
import datetime
import ipaddress
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[1]

# For a test of `small` that exercises the transport (sizes, stops, late replies and kills), and one of each feature.
on_both_transports = pytest.mark.parametrize("transport", ["direct", "ray"])


def shared(relative):
    """A path under ../shared. The test skips where that folder is absent, but never in CI."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"../shared/{relative} is absent")
    return path


def python(*arguments, timeout=200, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)


def script(text, **given):
    """The globals of a main script with this text. Its functions and classes travel by value."""
    names = {"__name__": "__main__", **given}
    exec(text, names)
    return names


def cli(*arguments, **options):
    return python("-m", "coded_exec", *arguments, **options)


def eventually(condition, seconds=60):
    """Waits for something that other processes do in their own time."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def when(condition, action, *arguments):
    """Acts from another thread, once the condition holds."""
    threading.Thread(target=lambda: eventually(condition) or action(*arguments), daemon=True).start()


def kill(cluster, *workers):
    for pid in [cluster.workers[worker].pid for worker in workers]:
        os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def paused(cluster, *workers):
    processes = [psutil.Process(cluster.workers[worker].pid) for worker in workers]
    try:
        for process in processes:
            process.suspend()
        eventually(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def tls_settings(folder):
    """Ray's variables for TLS, with a new certificate in that folder."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    hosts = x509.SubjectAlternativeName(
        [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    )
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (folder / "cert").write_bytes(
        certificate.add_extension(hosts, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    files = {"RAY_TLS_SERVER_CERT": "cert", "RAY_TLS_CA_CERT": "cert", "RAY_TLS_SERVER_KEY": "key"}
    return {variable: str(folder / file) for variable, file in files.items()} | {"RAY_USE_TLS": "1"}
