"""The library inside a user's program: its terminal, threads, CPUs, devices, hashes and death."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import ray
from support import eventually, python, running

import coded_exec as ce

TALKATIVE = r"""
import asyncio, contextlib, ctypes, io, json, logging, os, signal, subprocess, sys, time, warnings
import joblib, ray, coded_exec as ce

def until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)

def speak(item):
    warnings.warn("warned")
    logging.info("informed")
    logging.debug("hidden")
    logging.getLogger("quiet").error("hidden")
    logging.getLogger("loud").debug("detailed")
    os.system("echo from a shell > /dev/stdout")
    ctypes.CDLL(None).printf(b"from C\n")

def chatter(item):
    for line in range(200):
        print("line", item, line, "é")

def own_log():
    logging.basicConfig(filename="own.log", format="%(message)s")
    print("initialized")

def speak_when_dead(_):
    # It is no child of the worker's, so it outlives the kill, and it speaks when the worker's end of its input closes.
    os.shell = subprocess.Popen(
        ["sh", "-c", "exec 3<&0; (trap '' TERM HUP; read _ <&3; echo posthumous >&2; echo >> spoken) &"],
        stdin=subprocess.PIPE, start_new_session=True,
    )
    os.shell.wait()
    print("in time", file=sys.stderr)

def nested(item):
    with joblib.parallel_config(backend="coded_exec", n_jobs=2):
        return joblib.Parallel()(joblib.delayed(pow)(item, power) for power in range(3))

def text_hash(_):
    return hash("text"), ray.get_runtime_context().runtime_env.get("env_vars")

if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
seen = {}
pool = asyncio.run(asyncio.to_thread(ce.Executor, backup=None))  # That thread starts Ray, and ends.
seen["pool"] = repr(pool)
logging.basicConfig(level=logging.INFO, format="<{levelname}> {message}", style="{")
logging.getLogger("coded_exec").setLevel(logging.WARNING)
logging.getLogger("quiet").setLevel(logging.CRITICAL)
logging.getLogger("loud").setLevel(logging.DEBUG)
with contextlib.redirect_stdout(io.StringIO()) as cell:
    pool.submit(print, "no newline", end="").result()
    until(cell.getvalue)
    seen["cell"] = cell.getvalue()
    ray.get(ray.remote(num_cpus=0)(lambda: print("plain task")).remote())
    until(lambda: "plain task" in cell.getvalue())
    seen["plain"] = cell.getvalue()
pool.submit(speak, 0).result()
with ce.Executor(1, initializer=own_log, backup=None) as other:
    other.submit(logging.info, "to its own file").result()
    other.submit(speak_when_dead, 0).result()
ce.register_joblib(backup=None)
seen["nested"] = joblib.Parallel(2, backend="threading")(map(joblib.delayed(nested), (2, 3)))
with ce.Cluster(2) as cluster:
    data = cluster.scatter([0, 1], load=lambda part: print("loaded", part) or part, tolerate=0)
    data.sum(lambda part: chatter(part) or 0)
    seen["hashes"] = [*data.map(text_hash), pool.submit(text_hash, 0).result()]
    os.environ["PYTHONHASHSEED"] = "5"
    os.kill(cluster.workers[0].pid, signal.SIGKILL)
    seen["hashes"] += data.map(text_hash)
    data.map(speak_when_dead)
until(lambda: os.path.exists("spoken") and os.path.getsize("spoken") == 3)
seen["spoken"] = os.path.getsize("spoken")
json.dump(seen, open("seen.json", "w"))
pool.submit(print, "last words", end="")
"""


def hash_under(seed):
    return int(python("-c", "print(hash('text'))", env=os.environ | {"PYTHONHASHSEED": seed}).stdout)


@pytest.fixture(scope="module")
def talkative(tmp_path_factory):
    """The finished program, with what it saw as `seen`."""
    folder = tmp_path_factory.mktemp("talkative")
    settings = {"PYTHONHASHSEED": "random", "PYTHONIOENCODING": "ascii"}
    done = python("-c", TALKATIVE, cwd=folder, env=os.environ | settings)
    assert done.returncode == 0, done.stderr
    done.seen, done.folder = json.loads((folder / "seen.json").read_text()), folder
    return done


@pytest.mark.own_ray
def test_all_that_is_printed_arrives_in_whole_lines_up_to_the_exit_and_nothing_else_does(talkative):
    lines = talkative.stdout.splitlines()
    for part in 0, 1:
        assert [line for line in lines if line.startswith(f"line {part}")] == [
            rf"line {part} {line} \xe9" for line in range(200)
        ]
    others = [line for line in lines if not line.startswith("line")]
    assert set(others) == {"from a shell", "from C", "initialized", "loaded 0", "loaded 1", "last words"}


@pytest.mark.own_ray
def test_output_goes_to_the_stream_of_the_moment_and_plain_ray_tasks_print_too(talkative):
    assert talkative.seen["cell"] == "no newline"
    assert "plain task" in talkative.seen["plain"]


@pytest.mark.own_ray
def test_workers_warn_and_log_as_the_driver_would(talkative):
    lines = talkative.stderr.splitlines()
    assert sum(line.endswith("UserWarning: warned") for line in lines) == 1
    logged = [line for line in lines if re.match("<[A-Z]+> ", line) and "worker 0" not in line]
    assert logged == ["<INFO> informed", "<DEBUG> detailed"] and "hidden" not in talkative.stderr
    assert (talkative.folder / "own.log").read_text() == "to its own file\n"


@pytest.mark.own_ray
def test_what_reaches_stderr_after_we_kill_a_worker_is_not_shown(talkative):
    assert talkative.seen["spoken"] == talkative.stderr.count("in time") == 3
    assert "posthumous" not in talkative.stderr


@pytest.mark.own_ray
def test_ray_outlives_the_thread_that_started_it(talkative):
    assert talkative.seen["nested"] == [[1, 2, 4], [1, 3, 9]]


@pytest.mark.own_ray
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_affinity_bounds_the_default_size(talkative):
    assert talkative.seen["pool"] == "<Executor, 1 at a time>"


@pytest.mark.own_ray
def test_hashes_agree_on_a_private_ray_after_a_restart_too_with_no_runtime_environment(talkative):
    assert talkative.seen["hashes"] == [[hash_under("0"), None]] * 5


@pytest.mark.own_ray
def test_a_killed_driver_takes_ray_with_it_but_none_of_its_own_processes():
    script = """
import os, subprocess, time, coded_exec as ce
bystander = subprocess.Popen(["sleep", "999"])
pool = ce.Executor(1)
pool.submit(abs, 1).result()
if not (fork := os.fork()):
    time.sleep(999)
print(bystander.pid, fork, flush=True)
time.sleep(999)
"""
    with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as driver:
        own = set(map(int, driver.stdout.readline().split()))
        tree = driver.children(recursive=True)
        try:
            assert {"raylet", "gcs_server"} <= {process.name() for process in driver.children()}
            driver.send_signal(signal.SIGKILL)
            eventually(lambda: {process.pid for process in tree if running(process.pid)} == own)
        finally:
            for process in [driver, *tree]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def test_on_a_joined_ray_output_arrives_and_hashes_follow_the_driver_or_a_runtime_environment(ray_session):
    script = """
import contextlib, io, logging, os, sys, time, ray, coded_exec as ce

def text_hash(**options):
    with ce.Executor(1, backup=None, address=sys.argv[1], **options) as pool:
        print("hash", pool.submit(hash, "text").result())

with ce.Cluster(2, address=sys.argv[1]) as cluster:
    logging.basicConfig(level=logging.INFO)
    data = cluster.scatter(["text"] * 2, tolerate=0)
    for each in data.map(hash):
        print("hash", each)
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        data.map(logging.info)
        deadline = time.monotonic() + 30
        while "INFO:root:text" not in errors.getvalue():
            assert time.monotonic() < deadline, "nothing was logged"
            time.sleep(0.02)
    text_hash(ray_options={"runtime_env": {"env_vars": {"PYTHONHASHSEED": "8"}}})
ray.init(sys.argv[1], runtime_env={"env_vars": {"PYTHONHASHSEED": "9"}})
text_hash()
"""
    address = ray.get_runtime_context().gcs_address
    done = python("-c", script, address, env=os.environ | {"PYTHONHASHSEED": "7"})
    hashes = [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("hash ")]
    assert hashes == list(map(hash_under, "7789")), done.stderr


def test_no_variable_by_which_ray_assigns_devices_follows_the_driver(ray_session, monkeypatch):
    from ray._private.accelerators import get_all_accelerator_managers

    names = {manager.get_visible_accelerator_ids_env_var() for manager in get_all_accelerator_managers()}
    names = sorted(names - {None})

    def look():
        return [os.environ.get(name) for name in [*names, "ORDINARY"]]

    with ce.Executor(1, backup=None) as pool:
        *before, _ = pool.submit(look).result()
        for name in *names, "ORDINARY":
            monkeypatch.setenv(name, "the driver's")
        assert pool.submit(look).result() == [*before, "the driver's"]
