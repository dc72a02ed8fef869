"""Progress on standard error: a bar in a terminal or a notebook, and a line now and then elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

LINE_INTERVAL = 5  # seconds between two lines of progress, where there can be no bar


@contextlib.contextmanager
def progress(label: str, total: int, show: bool | None = True) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each of `total` steps.

    With `show=None`, progress is shown only in a terminal or a notebook.
    """
    if show is False:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        text = TextColumn("{task.description}", markup=False)
        columns = text, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(
            *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda: bar.advance(task)
        return
    done, shown_at = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, shown_at
        done += 1
        if show and (done == total or time.monotonic() > shown_at + LINE_INTERVAL):
            shown_at = time.monotonic()
            print(f"{label}: {done}/{total}", file=sys.stderr, flush=True)

    yield advance
