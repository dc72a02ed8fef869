"""Bootstrap intervals for least-squares weights through cluster.map, checked against scikit-learn."""

from functools import partial

import common
import inputs
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression

import coded_exec as ce

BATCH = 50  # resamples in one item


def resamples(seed, rows):
    """A batch depends on its seed alone, so a backup copy computes the same."""
    rng = np.random.default_rng(seed)
    return (rng.integers(rows, size=rows) for _ in range(BATCH))


def fit_batch(X, y, seed):
    return [np.linalg.lstsq(X[rows], y[rows])[0] for rows in resamples(seed, len(X))]


@common.plain_errors()
def main(argv=None):
    parser = common.options(__doc__, f"{inputs.TABLE} (default: diabetes)", unit=0.2, coded=False)
    parser.add_argument("--batches", type=common.count, default=48, help=f"of {BATCH} fits (default: 48)")
    args = parser.parse_args(argv)
    X, y = inputs.samples(args.file, load_diabetes)
    fit, seeds, injected = partial(fit_batch, X, y), range(args.batches), common.stragglers(args)
    print(f"{BATCH * args.batches:,} resamples of {len(X):,} samples")

    answers, times = {}, {}
    with common.start(args) as cluster:
        cluster.map(fit, range(args.workers))  # the first call pays for starting the processes
        cluster.stragglers = injected  # an item's luck depends on its place in the list, in both calls
        # Backups go last, so that only they pay for replacing the processes that they kill.
        for name, backup in {"without backups": None, "with backups": ce.Speculative()}.items():
            with common.timed(times, name):
                answers[name] = np.array(cluster.map(fit, seeds, backup=backup))
    common.compare(times["with backups"], times["without backups"])

    def error(weights):
        """Of the predictions, on the first resample of each batch."""
        worst = []
        for seed in seeds:
            rows = next(resamples(seed, len(X)))
            expected = LinearRegression(fit_intercept=False).fit(X[rows], y[rows]).predict(X[rows])
            worst.append(abs(X[rows] @ weights[seed, 0] - expected).max())
        return np.max(worst) / (abs(y).max() or 1)

    weights = common.check(answers, error, 1e-6, "scikit-learn").reshape(-1, X.shape[1])
    print("95% intervals for the weights of the standardised features, then the intercept:")
    print(np.percentile(weights, [2.5, 97.5], axis=0).T.round(3))


if __name__ == "__main__":
    main()
