import os
import time

import pytest
from support import eventually, running

import coded_exec as ce
from coded_exec.backend import objects


@pytest.fixture
def two_at_a_time(ray_session, monkeypatch):
    monkeypatch.setattr(objects, "capacities", lambda: {objects.current_node(): {"CPU": 2}})


def test_the_first_bad_part_is_named_though_a_later_one_fails_sooner(two_at_a_time, tmp_path):
    def part(number):
        (tmp_path / str(number)).touch()
        while not (tmp_path / "1").exists():
            time.sleep(0.01)
        time.sleep(1 if number == 0 else 0)
        raise ValueError(f"part {number}")

    with pytest.raises(ValueError, match="part 0"):
        list(objects.run_each(part, [[0], [1], [2]], 60))
    assert {path.name for path in tmp_path.iterdir()} == {"0", "1"}


def test_a_bad_part_cancels_no_other(two_at_a_time, tmp_path):
    """Ray can abort the driver if it cancels a task that is just ending."""
    began, go, ended = (tmp_path / name for name in ("began", "go", "ended"))

    def part(bad):
        if not bad:
            began.touch()
        while not (began if bad else go).exists():
            time.sleep(0.01)
        if bad:
            raise ValueError("a bad part")
        time.sleep(0.5)
        ended.touch()

    with pytest.raises(ValueError, match="a bad part"):
        list(objects.run_each(part, [[True], [False]], 60))
    go.touch()
    eventually(ended.exists)


def test_a_part_that_hangs_is_killed_at_the_timeout(ray_session, tmp_path):
    def part(hang):
        if hang:
            (tmp_path / str(os.getpid())).touch()
            time.sleep(600)

    list(objects.run_each(part, [[False]], 60))  # so that a process is up
    for seconds in 1, 5, 25:  # on a busy machine, the time may be up before the part has begun
        with pytest.raises(ce.JobTimeout, match=rf"no part was finished in {seconds} s.*raise timeout="):
            list(objects.run_each(part, [[True]], seconds))
        if any(tmp_path.iterdir()):
            break
    pids = [int(marker.name) for marker in tmp_path.iterdir()]
    assert pids
    eventually(lambda: not any(map(running, pids)))
