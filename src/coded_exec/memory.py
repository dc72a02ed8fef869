"""How much memory this process may use: the machine's, or less in a container or a batch job."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of Linux's control groups: the controller, its limit, its use, and the prefix in memory.stat.
_VERSIONS = [
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def free_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())]))


def _limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each control group that holds this process."""
    try:
        own = dict(line.split(":", 2)[1:] for line in _OWN.read_text().splitlines())
    except OSError:
        return
    for controller, limit, usage, prefix in _VERSIONS:
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (_GROUPS / controller / each for each in (group, *group.parents)):
            # A container sees its own group as the root, and none below. A group with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                most, used = (int((folder / name).read_text()) for name in (limit, usage))
                with contextlib.suppress(OSError):  # cached files give way to whatever needs their room
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    used -= sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield most, used
