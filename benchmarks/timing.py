"""Times the calls of a job."""

import time


def times(job, count):
    """The seconds that each of so many calls took."""
    found = []
    for _ in range(count):
        began = time.perf_counter()
        job()
        found.append(time.perf_counter() - began)
    return found
