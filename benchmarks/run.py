"""Runs the benchmarks, or those named, each in a process of its own, and prints one Markdown table."""

import subprocess
import sys
from pathlib import Path

ALL = (
    "round_trip",
    "injected",
    "pauses",
    "no_tuning",
    "sums",
    "captures",
    "training",
    "functions",
    "backups",
    "checkpoints",
    "several_nodes",
    "simulated_hosts",
    "elastic",
    "algebra",
    "scaling",
    "startup",
    "soak",
    "large_matrix",
)

if __name__ == "__main__":
    names = sys.argv[1:] or ALL
    if unknown := set(names) - set(ALL):
        sys.exit(f"there is no benchmark {', '.join(unknown)}. Choose from {', '.join(ALL)}.")
    print("| Case | Measured | Target |\n|---|---|---|", flush=True)
    codes = [subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py")]) for name in names]
    sys.exit(any(codes))
