"""Streams batches through a model that each process loads once, checked against scikit-learn's predictions.

With --checkpoint, a run that was killed goes on where it stopped.
"""

import contextlib
import hashlib
import tempfile
from pathlib import Path

import common
import inputs
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.kernel_ridge import KernelRidge

import coded_exec as ce

BATCH, MOST_ROWS = 256, 2000  # rows in an item, and rows to train on


class Predictor:
    """A kernel model, from a file. On a cluster, every node must see that file."""

    def __init__(self, path, version):
        """A checkpoint sees a file's name but not its contents, so `version` stands for those."""
        with np.load(path) as model:
            self.centres, self.weights, self.gamma = model["centres"], model["weights"], model["gamma"]

    def __call__(self, rows):
        distances = (rows**2).sum(1)[:, None] - 2 * rows @ self.centres.T + (self.centres**2).sum(1)
        return np.exp(-self.gamma * distances) @ self.weights


def requests(X, count):
    """Noisy samples stand for a source that is too large to hold."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield X[rng.integers(len(X), size=BATCH)] + rng.normal(0, 0.1, (BATCH, X.shape[1]))


def race(args, predict, X, options):
    answers, times = {}, {}
    with contextlib.ExitStack() as pools:
        for name, backup in {"without backups": None, "with backups": ce.Speculative()}.items():
            pool = pools.enter_context(ce.Executor(args.workers, backup=backup, **options))
            # Starts the processes, and loads the model.
            list(pool.imap(predict, requests(X, 4 * args.workers)))
            with common.timed(times, name):
                answers[name] = np.array(list(pool.imap(predict, requests(X, args.batches))))
    common.compare(times["with backups"], times["without backups"])
    return answers


@common.plain_errors()
def main(argv=None):
    parser = common.options(__doc__, f"{inputs.TABLE} (default: diabetes)", unit=0.05, coded=False)
    parser.add_argument("--batches", type=common.count, default=200, help=f"of {BATCH} rows (default: 200)")
    parser.add_argument(
        "--folder", help="for the model's file, which every node must see (default: a temporary one)"
    )
    parser.add_argument("--checkpoint", help="keep finished batches in this file, and skip those that it has")
    parser.set_defaults(workers=4)
    args = parser.parse_args(argv)
    X, y = inputs.samples(args.file, load_diabetes)
    model = KernelRidge(kernel="rbf", gamma=1 / X.shape[1]).fit(X[:MOST_ROWS], y[:MOST_ROWS])
    print(f"{BATCH * args.batches:,} predictions from {len(model.X_fit_):,} samples")

    options = {"address": args.address, "log": args.log, "stragglers": common.stragglers(args)}
    with contextlib.ExitStack() as stack:
        # The model's path is part of each call's key, so with a checkpoint it must be the same in every run.
        if args.checkpoint:
            path = Path(
                args.folder or Path(args.checkpoint).parent, f"{Path(args.checkpoint).name}.model.npz"
            )
        else:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.folder)), "model.npz")
        np.savez(path, centres=model.X_fit_, weights=model.dual_coef_, gamma=model.gamma)
        version = hashlib.sha256(model.X_fit_.tobytes() + model.dual_coef_.tobytes()).hexdigest()
        predict = ce.per_process(Predictor, path.absolute(), version)
        if args.checkpoint:
            pool = stack.enter_context(ce.Executor(args.workers, checkpoint=args.checkpoint, **options))
            answers = {
                "resumable": np.array(list(pool.imap(predict, requests(X, args.batches), progress=True)))
            }
        else:
            answers = race(args, predict, X, options)

    expected = np.array([model.predict(rows) for rows in requests(X, args.batches)])
    common.check(
        answers, lambda found: abs(found - expected).max() / (abs(y).max() or 1), 1e-9, "scikit-learn"
    )


if __name__ == "__main__":
    main()
