"""`coded-exec report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    log: Annotated[Path, Argument(help="A file written by log= or --log.")],
    out: Annotated[Path, Option("--out", "-o", help="The page to write.")] = Path("report.html"),
) -> None:
    """Turn a log into one self-contained HTML page: what happened, tails, timelines and who straggles."""
    from ..records.reading import read_whole

    if out.exists() and out.samefile(log):
        raise ValueError(f"{out} is the log itself. Give -o another path, such as report.html.")
    records, events = read_whole(log)
    from ..report.page import page  # slow to import, so bad input is refused first

    # A file's name may hold bytes that are not valid UTF-8.
    out.write_text(page(records, log.name, events), encoding="utf-8", errors="replace")
    print(f"Wrote {out}, from {len(records):,} job{'s' * (len(records) != 1)}.")
