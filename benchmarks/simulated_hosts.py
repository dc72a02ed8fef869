"""A step on up to 1,000 hosts, as the real dispatcher runs it over a model network. Nothing here is measured.

w and the result are 16 MB, links carry 1 Gbit/s each way, and a share takes one transfer time to compute. Values move
32 kB a step of time, and one hop. TCP and the master's CPU are not modelled.
"""

import sys
from pathlib import Path

from rows import duration, show

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from virtual import world as virtual

from coded_exec.scheduling.forecast import LatencyHistory

SIZE, RATE, CHUNK = 16_000_000, 125_000_000, 2**15
TRANSFER = virtual.SHARE = SIZE / RATE


class Hosts(virtual.World):
    def __init__(self, hosts):
        super().__init__(0, hosts, nodes=hosts, noise=0, chains=True, first_node=1, stop_timeout=600)
        self.network.rate, self.network.step = RATE, CHUNK / RATE
        self.key, self.policy = self.scatter(4 * hosts), LatencyHistory()
        self.run(lambda: not self.waiting)

    def check(self):
        """The soak does that. With so many workers it would take most of the time."""

    def step(self):
        options = {"runs_user_code": True, "adds": True, "result_size": SIZE}
        self.submit(spec := virtual.TracedJob(self.key, self.codes[self.key], self.policy, SIZE, **options))
        self.run(lambda: spec.ended)
        return spec.ended.ended_at - spec.begun


def measure():
    for hosts in 8, 64, 1000:
        world = Hosts(hosts)
        world.step()
        quiet = world.step()
        world.after(0.75 * quiet, world.pause, hosts // 2, 100)
        times = quiet, world.step(), world.step()
        ring, star = TRANSFER * (1 + 2 * (hosts - 1) / hosts), TRANSFER * (1 + 2 * hosts)
        measured = "quiet {}, with a pause {}, without that host {}".format(*map(duration, times))
        yield (
            f"{hosts} simulated hosts",
            f"{measured}; an ideal ring {duration(ring)}, the star {duration(star)}",
            "",
            True,
        )


if __name__ == "__main__":
    show(measure())
