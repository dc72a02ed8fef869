"""Progress on standard error: a bar in a terminal or a notebook, and a line now and then elsewhere."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

LINE_INTERVAL = 5  # seconds between two lines of progress, where there can be no bar
BAR_INTERVAL = 0.25


class Meter:
    """Counts that one thread adds to. A thread of its own shows them, so they are shown while nothing ends too.

    With `show=None`, progress is shown only in a terminal or a notebook. With `calls`, backups and failures are too.
    """

    def __init__(self, label: str, total: int | None, show: bool | None = True, calls: bool = False) -> None:
        self.done = self.reused = self.backups = self.failures = 0
        self._label, self._total, self._show, self._calls = label, total, show, calls
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="coded-exec progress", daemon=True)

    def start(self) -> None:
        self._began = time.monotonic()
        if self._show is not False:
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def text(self) -> str:
        # Reused results took no time, so they say nothing of how long the rest will take.
        rate = (self.done - self.reused) / max(time.monotonic() - self._began, 1e-9)
        words = [f"{self.done}" + f"/{self._total}" * (self._total is not None)]
        words += [f"{self.reused} reused"] * bool(self.reused)
        if rate:
            words.append(
                f"{rate:,.{0 if rate >= 100 else 1}f} a second" if rate >= 1 else f"{1 / rate:,.1f} s each"
            )
            if self._total is not None and self.done < self._total:
                minutes, seconds = divmod(round((self._total - self.done) / rate), 60)
                words.append(f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left")
        if self._calls:
            words += [f"{self.backups} backup{'s' * (self.backups != 1)}", f"{self.failures} failed"]
        return ", ".join(words)

    def _run(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        console = Console(stderr=True)
        if console.is_terminal or console.is_jupyter:
            label, text = (
                TextColumn(each, markup=False) for each in ("{task.description}", "{task.fields[text]}")
            )
            options = {"auto_refresh": False, "redirect_stdout": False, "transient": not self._calls}
            with Progress(label, BarColumn(), text, console=console, **options) as bar:  # type: ignore[arg-type]
                task, stopped = bar.add_task(self._label, total=self._total, text=""), False
                while not stopped:
                    stopped = self._stopped.wait(BAR_INTERVAL)
                    bar.update(task, completed=self.done, text=self.text(), refresh=True)
        elif self._show:
            stopped = False
            while not stopped:
                stopped = self._stopped.wait(LINE_INTERVAL)
                print(f"{self._label}: {self.text()}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(label: str, total: int, show: bool | None = True) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each of `total` steps."""
    (meter := Meter(label, total, show)).start()

    def advance() -> None:
        meter.done += 1

    try:
        yield advance
    finally:
        meter.stop()
