import contextlib
import os
import shutil

import pytest
from deploy.launch import Site, until
from deploy.remote import TRANSPORTS, Driver, results

PROGRAMS = ("ip", "nft", "nsenter", "ps", "rsync", "ssh", "sshd", "tc", "unshare")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The hosts, once `ray up` has returned. The workers are still joining."""
    missing = [name for name in PROGRAMS if not shutil.which(name, path="/usr/sbin:/usr/bin:/sbin:/bin")]
    if missing or os.geteuid():
        pytest.fail(
            f"these tests need root and the programs in docs/deploying.md. Missing: {missing or 'root'}"
        )
    with contextlib.closing(Site(tmp_path_factory.mktemp("hosts"))) as site:
        site.ray("up", "--yes")
        yield site


@pytest.fixture(scope="session")
def driver(site):
    return Driver(site.head)


@pytest.fixture(scope="session")
def whole(site, driver):
    """Waits until every host is a live node."""
    everyone = sorted(node.address for node in site.nodes)
    return lambda: until(lambda: driver.call("any", "nodes") == everyone, "every host to join")


@pytest.fixture(scope="session")
def clusters(driver, whole):
    """Opens a Cluster on each transport, for a `with` block."""

    @contextlib.contextmanager
    def clusters(**options):
        whole()
        results({name: driver.start(name, "open", transport=name, **options) for name in TRANSPORTS})
        try:
            yield
        finally:
            driver.both("close")

    return clusters


@pytest.fixture
def measured(capsys):
    """Shows a figure that depends on the machine, and so is not asserted."""

    def show(text):
        with capsys.disabled():
            print(f"\n  measured: {text}", end=" ")

    return show
