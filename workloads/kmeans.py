"""Lloyd's k-means with one sum a step, checked against scikit-learn."""

import common
import inputs
import numpy as np
import summing
from sklearn import cluster, datasets

MOST_STEPS = 1000


def statistics(points, centres):
    """For each centre, the sum and the number of the points that are nearest to it."""
    nearest = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
    members = nearest == np.arange(len(centres))[:, None]
    return {"sums": members @ points, "counts": members.sum(axis=1)}


def lloyd(data, centres):
    for _ in range(MOST_STEPS):
        found = data.sum(statistics, centres)
        if not found["counts"].all():
            raise ValueError("a centre lost all its points. Use fewer --clusters, or another --seed.")
        centres, before = found["sums"] / found["counts"][:, None], centres
        if np.array_equal(centres, before):
            return centres
    raise ValueError(f"k-means did not settle in {MOST_STEPS:,} steps. Use fewer --clusters.")


@common.plain_errors()
def main(argv=None):
    parser = common.options(__doc__, f"{inputs.TABLE}, which is left out (default: the digits)")
    parser.add_argument("--clusters", type=common.count, default=10, help="how many (default: %(default)s)")
    args = parser.parse_args(argv)
    points = inputs.samples(args.file, datasets.load_digits)[0][:, :-1]
    if args.clusters > len(np.unique(points, axis=0)):
        raise ValueError(f"there are fewer different points than the {args.clusters:,} --clusters")
    first = cluster.kmeans_plusplus(points, args.clusters, random_state=args.seed)[0]
    print(f"{len(points):,} points in {points.shape[1]:,} dimensions")

    answers = summing.race(args, points, lambda data: lloyd(data, first))

    oracle = cluster.KMeans(args.clusters, init=first, n_init=1, tol=0, max_iter=MOST_STEPS).fit(points)
    common.check(answers, lambda centres: abs(centres - oracle.cluster_centers_).max(), 1e-9, "scikit-learn")
    print("Points in each cluster:", np.bincount(oracle.labels_))


if __name__ == "__main__":
    main()
