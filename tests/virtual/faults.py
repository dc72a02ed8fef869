"""Seeded clients and faults, in any order, for a `World`."""

import functools
import math
import random

import coded_exec as ce
from coded_exec.codes.layout import adaptive_code, layout
from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.codes.seating import seated
from coded_exec.scheduling.forecast import LatencyHistory

from .world import AMPLE, HANG, SHARE, STOP_TIMEOUT, Link, Process, Run, TracedJob, World, check_holders


@functools.cache
def _code(kind, n, k):
    if kind == "sum":
        return ReplicatedParts(n, k, parts=[1, n + 1, 2 * n][k % 3], hosts=("",) * n)
    if kind in ("large", "striped"):
        return adaptive_code(None if kind == "large" else "sparse", n, n - k)
    return layout(None, n, k, 2) if kind == "chunks" else layout(kind, n, k)


def soak(seed, jobs):
    """Returns the world, once that many jobs have ended and it has recovered from every fault."""
    luck = random.Random(seed)
    n = luck.randint(1, 6)
    nodes, in_flight, restarts = luck.randint(1, 3), luck.choice([1, 1, 2, 5]), luck.choice([10**6] * 9 + [1])
    hangs = (
        seed % 4 == 0
    )  # Functions hang for a long time in these worlds, and the general limit is long too.
    elastic = seed % 2 == 1 or seed % 8 == 4  # Here nodes come and go, and the cluster is resized.
    chains = seed % 5 == 2  # Here large values pass from host to host.
    if chains:
        n, nodes = n + 2, nodes + 2
    size, capacity = n, math.inf
    if elastic and luck.random() < 0.7:
        size, capacity = luck.choice([n, (luck.randint(1, n), n + luck.randint(0, 3))]), math.ceil(n / nodes)
    world = World(
        seed, size, nodes, in_flight, restarts, 1.0, HANG / 2 if hangs else STOP_TIMEOUT, capacity, chains
    )
    world.relay_pauses = 0.01
    try:
        _soak(world, luck, jobs, hangs, elastic, chains)
    except Exception as error:
        story = "\n".join(f"{time:.6f} {name} {_told(arguments)}" for time, name, arguments in world.story)
        raise AssertionError(
            f"{error!r}, at seed {seed} with {jobs} jobs. The last events:\n{story}"
        ) from error
    return world


def _told(value):
    if isinstance(value, tuple):
        return " ".join(map(_told, value))
    if isinstance(value, Link | Process):
        return f"worker {getattr(value, 'process', value).worker}"
    if isinstance(value, Run | TracedJob):
        return f"job {getattr(value, 'spec', value).job_id}"
    return getattr(value, "__name__", str(value))


def _soak(world, luck, jobs, hangs, elastic, chains):
    left, data = jobs, []

    def new_data():
        workers = world.mover.placement.workers
        kind = luck.choice(["gaussian", "gaussian", "repetition", "chunks", "sum", "sum", "large", "striped"])
        if elastic and kind not in ("gaussian", "chunks"):
            tolerate = luck.randint(0, 2)
            key = world.encode(tolerate) if kind == "large" else world.scatter(luck.randint(1, 20), tolerate)
        else:
            key = world.load(seated(_code(kind, len(workers), luck.randint(1, len(workers))), workers))
        policy = luck.choice([ce.Immediately(), ce.After(SHARE), ce.Speculative(minimum=0, fallback=0.1)])
        code = world.codes[key]
        data.append((key, code, LatencyHistory() if code.adaptive else policy, world.data.get(key)))

    def change():
        kind, node = luck.random(), luck.choice(world.nodes)
        if kind < 0.3 and len(world.nodes) < 4:
            world.add_node()
        elif kind < 0.6 and len({*world.nodes} - world.draining - {node}):
            world.lose_node(node) if kind < 0.45 else world.drain(node, luck.choice([0.3, 2, 30]))
        elif kind < 0.95 and None not in world.waiting:
            most = max(luck.randint(1, 9), len(world.membership.pinned()))
            world.resize(luck.choice([most, (luck.randint(1, most), most)]), luck.choice([2, 10]))
        else:
            world.move_error = None if world.move_error or luck.random() < 0.5 else MemoryError()

    def fault():
        kind, worker, seconds = (
            luck.random(),
            luck.choice([*world.processes]),
            luck.choice([0.005, 0.1, 0.1, 0.5, 6]),
        )
        if elastic and luck.random() < 0.3:
            change()
        elif chains and luck.random() < 0.2:
            ways = luck.choice([["in"], ["out"], ["in", "out"]])
            world.wall() if kind < 0.05 else world.slow_down(luck.choice(world.nodes), ways, 3 * seconds)
        elif kind < 0.2:
            world.kill(worker)
        elif kind < 0.5:
            world.pause(worker, seconds)
        elif kind < 0.6:
            world.partition(luck.choice(world.nodes), seconds)
        elif kind < 0.65:
            world.unlink(world.links.get(worker))
        elif kind < 0.66 and len(world.nodes) < 3:
            world.add_node()
        elif kind < 0.8:
            new_data()
        elif len(data) > 1:
            world.release(data[0][0])
            world.after(0.01, data.remove, data[0]) if data[0] not in closing else None
            closing.append(data[0])

    def client():
        nonlocal left
        if not left:
            return
        left -= 1
        key, code, policy, placed = luck.choice(data or closing)
        runs_user_code, short = isinstance(code, ReplicatedParts), luck.random() < 0.1
        spec = TracedJob(key, code, policy, luck.choice(sizes), runs_user_code=runs_user_code, then=client)
        spec.data = placed
        if chains and runs_user_code:
            spec.adds, spec.result_size = luck.random() < 0.9, luck.choice(sizes)
            spec.odd_part = luck.randrange(code.parts) if luck.random() < 0.01 else -1
        spec.checked = not runs_user_code and luck.random() < 0.3
        if short:
            spec.deadline = world.now + luck.random() * 5 * SHARE
        else:
            spec.timeout = AMPLE
        if runs_user_code and luck.random() < 0.005:
            spec.poison = luck.randrange(code.parts)
        elif runs_user_code and hangs and luck.random() < 0.05:
            spec.hanging = luck.randrange(code.parts)
        world.submit(spec)
        if luck.random() < 0.05:
            world.after(luck.random() * 3 * SHARE, world.cancel, spec)
        if luck.random() < 0.1:
            world.after(luck.random() * 3 * SHARE, fault)
        if (
            elastic and luck.random() < 0.03
        ):  # Changes take seconds, so that jobs should meet each of their stages.
            spec.then = functools.partial(world.after, luck.random() * 2, client)
            spec.then.__name__ = "rest"

    closing, sizes = [], luck.choice([[8], [10**6], [8, 5000, 10**6]])
    sizes = [8, 2**20, 2**21] if chains else sizes
    new_data()
    for _ in range(luck.randint(1, 8)):
        world.after(0, client)
    world.run(lambda: world.outcomes.total() == jobs)

    world.wait(1)
    world.move_error = None
    world.wait(15 + HANG * hangs + 100 * elastic)
    dispatcher, placement = world.dispatcher, world.mover.placement
    assert not any(dispatcher.windows.sent) and not dispatcher.windows.unsent and not world.waiting
    assert len(dispatcher.broadcast.free) == dispatcher.windows.size + 8, "a slot was never freed"
    hubs = [world.hub, *(link.hub for link in world.links.values() if link.process.alive)]
    assert not any(values for hub in hubs for values in hub.values.values()), (
        "a hub kept an ended job's values"
    )
    assert not (chains and dispatcher.network.silent), "a worker is still taken for silent"
    for member in world.supervisor.members:
        if not (member.is_gone or member.failed or member.has_no_room):
            its = {key for key, code in world.codes.items() if member.index in code.workers}
            assert member.state == "up" and world.processes[member.index].keys == its
    up = tuple(member.index for member in world.supervisor.members if member.state == "up")
    if up and world.membership._probation < 60:
        sought = tuple(worker for worker in up if worker in world.membership.sought)
        assert placement.workers == sought or not sought, "it did not heal, or did not grow"
        for placed in world.data.values() if sought else ():
            assert tuple(placed.layout.code.workers) == placement.workers, "some data was left behind"
            if isinstance(placed.layout.code, ReplicatedParts):
                check_holders(placed.layout.code, placement, placed.tolerate)
