"""Reproduces the figures and tables of both papers, in theory, in simulation and on real workers.

The figures and their parameters are in figures.toml. docs/results.md gives the method and the results.
"""

import argparse
import fnmatch
import json
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from harness import charts
from harness.lab import Lab
from harness.measure import WRONG, measure
from harness.results import Claim, Result
from kinds import read_settings
from kinds.base import Kind

import coded_exec as ce

VERDICTS = {True: "holds", False: "DOES NOT HOLD", None: "not judged"}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        required=True,
        help="the folder for logs, tables and plots; a run in it is resumed",
    )
    add("--only", nargs="+", metavar="NAME", help="figures such as psw-4, 'hmkt-*', contention or errata")
    add("--quick", action="store_true", help="a few jobs for each point, and no verdict from them")
    add("--seed", type=int, help="the seed of all draws (default: 0)")
    add("--address", help="'auto', or the host:port of a running Ray (default: a private Ray)")
    add("--redraw", action="store_true", help="run no job: make the tables and plots from the logs in --out")
    add(
        "--figures",
        type=Path,
        default=Path(__file__).with_name("figures.toml"),
        help="an edited figures.toml",
    )
    return parser.parse_args()


def select(figures: list[Kind], only: list[str] | None) -> list[Kind]:
    names, chosen = [figure.name for figure in figures], set()
    for pattern in ",".join(only or ["*"]).split(","):
        if not (found := fnmatch.filter(names, pattern)):
            raise ValueError(f"no figure is called {pattern!r}. Choose from {', '.join(names)}.")
        chosen.update(found)
    return [figure for figure in figures if figure.name in chosen]


def remembered(logs: Path, options: argparse.Namespace) -> dict:
    """The options of the run in this folder. Runs that differ in them must not be mixed."""
    path, asked = logs / "options.json", {"seed": options.seed or 0, "quick": options.quick}
    if (logs / WRONG).exists():
        raise ValueError(f"{logs} cannot be used, since {(logs / WRONG).read_text()}")
    if not options.redraw:
        asked["address"] = options.address
        if not (logs / "jobs.jsonl").exists() or not (logs / "jobs.jsonl").stat().st_size:
            logs.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(asked))
    if not path.exists():
        raise ValueError(
            f"{path} is missing. Give the --out of an earlier run, or start one in a new folder."
        )
    stored = json.loads(path.read_text())
    if options.redraw:
        asked = stored | {"seed": stored["seed"] if options.seed is None else options.seed}
    if stored != asked:
        was = ", ".join(f"{name}={value}" for name, value in stored.items())
        raise ValueError(f"{options.out} holds a run with {was}. Repeat those options, or use another --out.")
    return stored


def verdict(claim: Claim, quick: bool) -> str:
    return VERDICTS[None if quick and claim.sampled else claim.holds]


def findings(result: Result, quick: bool) -> Iterator[str]:
    for claim in result.claims:
        yield f"  {verdict(claim, quick):13}  {claim.text} [{claim.evidence}]"
    for source in "simulated", "measured":
        rows = [r for p in result.panels for r in p.rows if r.source == source and r.theory is not None]
        if rows:
            missed = Counter(row.misses_theory_through for row in rows)
            doubted = sum(not row.interval_trusted for row in rows)
            causes = f"{missed['draws']} miss theory through their draws"
            causes += f" and {missed['overhead']} through overhead" * (source == "measured")
            yield f"  Of {len(rows)} {source} intervals, {doubted} mean nothing; {causes}."


def main() -> None:
    options = arguments()
    settings = read_settings(options.figures)
    figures, logs = select(settings.figure, options.only), options.out / "logs"
    run = remembered(logs, options)
    lab = Lab(logs, settings.quick if run["quick"] else settings.full, run["seed"], run["quick"])
    for figure in figures:
        try:
            lab.add(figure.groups())
        except (TypeError, ValueError) as error:
            raise ValueError(f"{figure.name} in {options.figures}: {error}") from None
    if stale := lab.stale():
        print(f"{stale:,} logged jobs ran with other parameters, and are left out.")
    if not options.redraw:
        measure(lab, options.address)
        for figure in figures:
            figure.measure(lab, options.address)
    tally = Counter()
    for figure in figures:
        result, title = figure.result(lab), f"{figure.name}: {figure.title}"
        text = "\n".join([title, *findings(result, lab.quick)])
        print(f"\n{text}")
        (options.out / f"{figure.name}.txt").write_text(text + "\n", encoding="utf-8")
        if result.panels:  # the errata have none, and are meant not to hold
            charts.write_csv(result, options.out / f"{figure.name}.csv")
            charts.write_png(result, title + " (quick run)" * lab.quick, options.out / f"{figure.name}.png")
            tally.update(verdict(claim, lab.quick) for claim in result.claims)
    if tally:
        held, failed, unjudged = (tally[word] for word in VERDICTS.values())
        print(f"\nOf the figures' claims, {held} hold, {failed} do not, and {unjudged} are not judged.")
        print(f"The plots are in {options.out}. A CSV's note column explains each point that misses theory.")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True, errors="replace")
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    # A closed terminal must resume paused workers too. Ray's own handler of SIGTERM already unwinds.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    except (ce.CodedExecError, ValueError, TypeError, OSError) as error:
        sys.exit(f"error: {error}")
