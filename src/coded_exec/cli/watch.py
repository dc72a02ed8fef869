"""`coded-exec watch`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

from typer import Argument

REFRESH_SECONDS = 0.5


def watch(log: Annotated[Path, Argument(help="A file written by log= or --log.")]) -> None:
    """Follow a growing log as a live table, until Ctrl-C. Off a terminal, print it once."""
    from rich.console import Console
    from rich.live import Live

    from ..report.live import LiveView

    console = Console()
    with contextlib.closing(LiveView(log)) as view:
        if not console.is_terminal:
            Console(width=max(console.width, 140)).print(view.render(time.time()))
            return
        with contextlib.suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(view.render(time.time(), console.height), refresh=True)
                time.sleep(REFRESH_SECONDS)
