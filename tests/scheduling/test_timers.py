import math
import random
import tracemalloc

from coded_exec.scheduling.timers import Timers


def test_timers_agree_with_a_plain_dictionary():
    luck, timers, model = random.Random(1), Timers(), {}
    for step in range(1500):
        key, time = luck.randrange(8), luck.choice([math.inf, *range(10)])
        # The stretches with no `due` leave enough stale entries for the heap to be rebuilt.
        if step % 500 < 250 and luck.random() < 0.2:
            now = luck.randrange(5)
            expected = [key for key in sorted(model, key=model.get) if model[key] <= now]
            assert list(timers.due(now)) == expected
            model = {key: time for key, time in model.items() if key not in expected}
        else:
            model.pop(key, None)
            timers.clear(key) if time == 0 else timers.set(key, time)
            if 0 < time < math.inf:
                model[key] = time
        assert (len(timers), key in timers) == (len(model), key in model)
        if step % 500 < 250:
            first = min(model, key=model.get, default=None)
            assert timers.first() == (model.get(first, math.inf), first)


def test_a_timer_that_keeps_moving_takes_no_more_memory():
    timers = Timers()
    tracemalloc.start()
    try:
        for time in range(2000):
            timers.set("key", float(time))
        assert tracemalloc.get_traced_memory()[1] < 30_000
    finally:
        tracemalloc.stop()
    assert (timers.first(), list(timers.due(math.inf))) == ((1999, "key"), ["key"])
