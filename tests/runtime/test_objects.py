import os
import time

import pytest
from support import eventually, running

import coded_exec as ce
from coded_exec.runtime import objects


def test_a_bad_part_cancels_no_other(ray_session, tmp_path, monkeypatch):
    """Ray can abort the driver if it cancels a task that is just ending."""
    monkeypatch.setattr(objects, "capacities", lambda: {objects._here(): {"CPU": 2}})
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
    with pytest.raises(ce.JobTimeout, match=r"no part was finished in 5 s.*raise timeout="):
        list(objects.run_each(part, [[True]], 5))
    (marker,) = tmp_path.iterdir()
    eventually(lambda: not running(int(marker.name)))
