"""Ends a private Ray's processes if the driver is killed before it can do so itself.

Neither of Ray's own ways suits a library. On Linux it asks the kernel for a signal at the parent's death, but that
comes when the *thread* that started Ray ends. On macOS it moves the driver to a process group of its own, where a
Ctrl-C may not reach it, and in the end kills that whole group, with any of the user's processes that are in it.
"""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator

# It collects process groups until its input ends, which is when the driver does. A shell starts in a millisecond, and
# survives a `killall python`.
_SCRIPT = 'while read group; do groups="$groups -$group"; done; kill -s KILL -- $groups'
SHELL = "/bin/sh"

_writers: set[int] = set()  # the descriptor of the pipe to the running reaper, if there is one


@contextlib.contextmanager
def reaper() -> Iterator[Callable[[int], None]]:
    """Yields a function that takes a process group's ID. It is killed if this process dies within the block."""
    reader, writer = os.pipe()
    _writers.add(writer)

    def watch(group: int) -> None:
        os.write(writer, b"%d\n" % group)

    try:
        # In a session of its own, it gets none of the signals that are meant for the user's program.
        with subprocess.Popen(
            [SHELL, "-c", _SCRIPT],
            stdin=reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            start_new_session=True,
        ) as shell:
            try:
                yield watch
            finally:
                shell.kill()
    finally:
        os.close(reader)
        _close_writers()


def _close_writers() -> None:
    while _writers:
        os.close(_writers.pop())


os.register_at_fork(after_in_child=_close_writers)  # Or Ray would last as long as any forked child.
