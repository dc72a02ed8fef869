"""The on-premises file through the real `ray up`, then faults, then `ray down`. The tests run in order."""

import re
import time
from collections import Counter
from statistics import median

import numpy as np
import pytest
from deploy.hosts import SHARED
from deploy.launch import until
from deploy.remote import TRANSPORTS, DriverError, results

import coded_exec as ce

pytestmark = pytest.mark.hosts


def on(host, workers):
    return {worker["index"] for worker in workers if worker["node"] == host.address}


def all_up(driver, without=()):
    lost = {host.address for host in without}
    every = [worker for workers in driver.both("workers").values() for worker in workers]
    return all(worker["state"] == "up" and worker["node"] not in lost for worker in every)


def spread(driver, hosts):
    """Whether each cluster has two workers on each of these hosts."""
    counts = [Counter(worker["node"] for worker in workers) for workers in driver.both("workers").values()]
    return counts == [{host.address: 2 for host in hosts}] * 2


def typical(jobs):
    return median(job["seconds"] for job in jobs)


class TestLaunch:
    def test_a_cluster_waits_for_its_nodes(self, site, driver):
        driver.call("early", "open", workers=4, nodes=4, start_timeout=150)
        nodes = sorted(worker["node"] for worker in driver.call("early", "workers"))
        driver.call("early", "close")
        assert nodes == [node.address for node in site.nodes]

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_the_wait_has_a_limit(self, driver, whole, transport):
        whole()
        with pytest.raises(DriverError, match="NotEnoughWorkers: only 4 of 5 nodes"):
            driver.call("refused", "open", workers=2, transport=transport, nodes=5, start_timeout=0.5)

    def test_the_dashboard_is_on_loopback_and_wants_the_token(self, site):
        assert re.findall(r"(\S+):8265", site.head.run("ss -Hltn")) == ["127.0.0.1"]
        ask = (
            "import pathlib, requests; url = 'http://127.0.0.1:8265/api/jobs/'; "
            "token = pathlib.Path('.ray/auth_token').read_text().strip(); "
            "headers = [{}, {'Authorization': 'Bearer ' + token}]; "
            "print(*(requests.get(url, headers=h).status_code for h in headers))"
        )
        assert site.head.run(f'python -c "{ask}"').split() == ["401", "200"]

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_the_main_job(self, site, whole, transport):
        whole()
        log = f"{transport}.jsonl"
        site.ray(
            "exec",
            f"coded-exec run --address auto --transport {transport} --workers 8 --k 6 --jobs 20 --log {log}",
        )
        site.ray("rsync-down", f"~/{log}", log)
        records = ce.read_log(site.laptop.home / log)
        assert [(record.outcome, record.transport) for record in records] == [("done", transport)] * 20
        assert {a.node for record in records for a in record.attempts} == {
            node.address for node in site.nodes
        }

    def test_an_experiment(self, site, whole):
        whole()
        site.ray(
            "exec",
            "cd coded-exec && python experiments/run.py --out results --address auto --quick --only psw-6",
        )
        site.ray("rsync-down", "~/coded-exec/results/", "results/")
        folder = site.laptop.home / "results"
        records = ce.read_log(folder / "logs/jobs.jsonl")
        assert len({attempt.node for record in records for attempt in record.attempts}) == len(site.nodes)
        assert "measured" in (folder / "psw-6.csv").read_text()
        assert (folder / "psw-6.png").stat().st_size

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_another_version_on_one_host_is_an_error_naming_both(self, site, driver, whole, transport):
        whole()
        host = site.workers[1]
        (source,) = host.home.glob("coded-exec/venv/lib/*/site-packages/coded_exec/__init__.py")
        installed = source.read_text()
        source.write_text(installed.replace(f'"{ce.__version__}"', '"0.0.0.dev1"'))
        try:
            with pytest.raises(DriverError) as error:
                driver.call("refused", "open", workers=4, transport=transport)
        finally:
            source.write_text(installed)
        assert all(part in str(error.value) for part in (host.address, "0.0.0.dev1", ce.__version__))

    def test_a_firewall_that_leaves_one_port_open(self, site, driver, whole):
        whole()
        site.head.run(
            "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; };"
            " add rule inet wall in iifname eth0 tcp dport 7001 drop'"
        )
        attempts = {
            "blocked": driver.start("blocked", "open", workers=4, port=7001),
            "open": driver.start("open", "open", workers=4, port=7002),
        }
        with pytest.raises(DriverError, match=r'192\.0\.2\.10:7001.*transport="ray"'):
            attempts["blocked"].result()
        attempts["open"].result()
        peers = re.findall(r":7002\s+(\S+):", site.head.run("ss -Htn state established"))
        driver.call("open", "close")
        assert sorted(peers) == sorted(2 * [node.address for node in site.nodes])  # a worker's, and its hub's


class TestTwoWorkersOnEachNode:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def opened(cls, driver, clusters):
        with clusters(workers=8):
            assert driver.both("encode", "spare", 600, k=6) == {"direct": [], "ray": []}
            yield

    def test_workers_are_spread(self, site, driver):
        assert spread(driver, site.nodes)

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_a_node_that_holds_more_than_the_spare_workers_is_a_warning(self, driver, transport):
        (warning,) = driver.call(transport, "encode", "tight", 700, k=7)
        assert re.search(r"192\.0\.2\.1\d", warning)

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_a_copy_in_map_runs_on_another_node(self, driver, transport):
        hosts = driver.call(transport, "map_stuck_items", f"{SHARED}/stuck-{transport}")
        assert [first != copy for first, copy in hosts] == [True] * 4, hosts

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_a_slow_link(self, site, driver, measured, transport):
        host = site.workers[0]
        slow = on(host, driver.call(transport, "workers"))
        driver.call(transport, "encode", "tall", 6 * 125_000, k=6)  # replies of 1 MB
        normal = driver.call(transport, "jobs", "tall", 1.5)
        host.throttle("10mbit")
        try:
            jobs = driver.call(transport, "jobs", "tall", 3)
        finally:
            host.throttle(None)
        measured(f"{transport}, 10 Mbit/s: {typical(jobs) / typical(normal):.2f}× of {typical(normal):.4f} s")
        assert median(len(slow.intersection(job["used"])) for job in jobs) == 0

    def test_a_host_that_is_cut_off_briefly_keeps_its_workers(self, site, driver):
        host, before = site.workers[0], driver.both("workers")
        host.cut_off()
        try:
            during = driver.both("jobs", "spare", 1)
        finally:
            host.heal()
        for transport, job in driver.both("job", "tight").items():
            behind = on(host, before[transport])
            assert not any(behind.intersection(job["used"]) for job in during[transport])
            assert behind.intersection(job["used"])
        assert driver.both("workers") == before

    def test_a_host_that_is_cut_off_for_long_is_noticed_and_rejoins(self, site, driver, whole, measured):
        host = site.workers[0]
        normal = driver.both("jobs", "spare", 1.5)
        host.cut_off()
        try:
            running = driver.start_both("jobs", "spare", 14)
            noticed = until(lambda: not all_up(driver), "the loss to be noticed", timeout=30)
            back = noticed + until(lambda: all_up(driver, without=[host]), "its workers to restart")
            during = results(running)
        finally:
            host.heal()
        rejoined = whole()
        measured(
            f"cut off: noticed in {noticed:.1f} s, workers back in {back:.1f} s, rejoined in {rejoined:.1f} s"
        )
        for transport, jobs in during.items():
            ratio, worst = typical(jobs) / typical(normal[transport]), max(job["seconds"] for job in jobs)
            measured(
                f"{transport}, cut off: {ratio:.2f}× of {typical(normal[transport]):.4f} s, worst {worst:.3f} s"
            )
            assert worst < noticed  # so no job waited for Ray to notice
        until(lambda: all_up(driver) and spread(driver, site.nodes), "workers to move back to it", timeout=60)
        for transport, job in driver.both("job", "tight").items():
            assert on(host, driver.call(transport, "workers")).intersection(job["used"])


def encode_parts(driver, name):
    """Large enough for the shards to stay on their workers' nodes."""
    for transport in TRANSPORTS:
        driver.call(transport, "encode", name, 1_600_000, k=4, folder=f"{SHARED}/{name}-{transport}")


class TestHostsThatDie:
    """Six workers, none on the head, with k = 4. The three hosts die one after another."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def opened(cls, driver, clusters):
        with clusters(workers=6, ray_options={"label_selector": {"role": "worker"}}):
            driver.both("encode", "plain", 400, k=4)
            encode_parts(driver, "kept")
            yield

    def test_one_dies_in_a_job(self, site, driver):
        host, before = site.workers[0], driver.both("workers")
        assert spread(driver, site.workers)
        driver.both("delay", [2] * 6)
        running = driver.start_both("job", "plain")
        time.sleep(0.5)
        host.power_off()
        for transport, job in results(running).items():
            assert not on(host, before[transport]).intersection(job["used"])
        until(lambda: all_up(driver, without=[host]), "its workers to restart")
        for transport, workers in before.items():  # they answer with shards that nobody sent again
            reborn = on(host, workers)
            driver.call(transport, "delay", [0 if index in reborn else 1 for index in range(6)])
            assert reborn <= set(driver.call(transport, "job", "kept")["used"])
        driver.both("delay", None)

    def test_one_dies_while_loading(self, site, driver):
        host = site.workers[1]
        host.throttle("10mbit")
        loading = driver.start_both("encode", "late", 6 * 250_000, k=6)  # 4 MB for each, and none to spare
        until(lambda: host.received() > 1e6, "the shards to be on their way")
        assert not any(future.done() for future in loading.values())
        host.power_off()
        results(loading)
        assert all(len(job["used"]) == 6 for job in driver.both("job", "late").values())

    def test_a_job_waits_for_replacements_when_too_many_are_lost(self, site, driver, measured):
        until(lambda: all_up(driver, without=site.workers[:2]), "the workers to restart")
        encode_parts(driver, "changed")  # only now, since an earlier rebuild could leave copies on the head
        for path in site.network.shared.glob("changed-*/*.npy"):
            np.save(path, np.load(path) + 1)
        site.workers[2].power_off()
        waiting = driver.start_both("job", "plain")
        until(lambda: driver.call("any", "nodes") == [site.head.address], "the loss to be noticed")
        assert not any(future.done() for future in waiting.values())
        for host in site.workers:
            host.boot()
        start = time.monotonic()
        results(waiting)
        measured(f"all workers lost: the job ended {time.monotonic() - start:.1f} s after the hosts booted")

    def test_shards_that_were_lost_with_their_nodes_are_rebuilt_from_the_parts(self, driver):
        until(lambda: all_up(driver), "the workers to restart")
        driver.both("job", "kept")

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_unless_the_parts_have_changed(self, driver, transport):
        with pytest.raises(DriverError, match=rf"CodedExecError: .*changed-{transport}/\d\.npy.* changed"):
            driver.call(transport, "job", "changed")
        driver.call(transport, "job", "plain")


def test_ray_down_stops_every_node(site, whole, measured):
    whole()
    assert all("raylet" in node.programs() for node in site.nodes)
    site.ray("down", "--yes")
    seconds = until(
        lambda: not any({"raylet", "gcs_server"} & n.programs() for n in site.nodes), "Ray to stop"
    )
    measured(f"the workers stopped {seconds:.1f} s after `ray down` returned")
