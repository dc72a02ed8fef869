"""How much memory this process may use: the machine's, or less in a container or a batch job."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# Where Linux mounts its control groups (cgroups), and the file that lists those of this process.
_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroup v2 and then v1: the controller's name, the files that give the limit and the usage, and the prefix of
# the keys in memory.stat.
_VERSIONS = [
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def total_memory() -> int:
    """The most bytes that the machine and every cgroup of this process allow."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def free_memory() -> int:
    """The bytes that can still be allocated, counting those that now cache files."""
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())]))


def _limits() -> Iterator[tuple[int, int]]:
    """Yields the limit and the usage, in bytes, of each cgroup that holds this process and has a limit."""
    try:
        own = dict(line.split(":", 2)[1:] for line in _OWN_CGROUPS.read_text().splitlines())
    except OSError:
        return
    for controller, limit_file, usage_file, prefix in _VERSIONS:
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (_CGROUP_ROOT / controller / each for each in (group, *group.parents)):
            # A folder may be missing, since a container sees its own group as the root. A group with no limit has
            # "max" in place of a number. Both are skipped.
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                with contextlib.suppress(OSError):  # The kernel gives up its cache of files on demand.
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    used -= sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield limit, used
