"""The QR factorisation of a tall matrix (TSQR), checked against NumPy.

`reduce` gives R, and `transform` builds Q, which stays on the workers.
"""

import common
import inputs
import numpy as np
import summing
from scipy.linalg import solve_triangular
from sklearn import datasets

# Q is found by dividing by R, which loses digits in proportion to this. Past it, a second pass cannot win them back.
MAX_CONDITION = 1e12


def triangle(rows):
    return np.linalg.qr(rows, mode="r")


def joined(upper, lower):
    """The R of two blocks of rows is the R of their two Rs, one above the other."""
    return triangle(np.vstack([upper, lower]))


def divided(rows, r):
    return solve_triangular(r, rows.T, trans="T").T


def one_pass(data):
    r = data.reduce(triangle, joined)
    if len(r) < r.shape[1] or not np.linalg.cond(r) < MAX_CONDITION:
        raise ValueError("the columns are not independent. Remove those that are constant or repeat others.")
    r *= np.sign(r.diagonal())[:, None]  # A positive diagonal makes the factors unique.
    return data.transform(divided, r), r


def tsqr(data):
    """Q as scattered data, and R. The second pass makes Q orthogonal to rounding even if the first did not."""
    rough, first = one_pass(data)
    with rough:
        q, second = one_pass(rough)
    return q, second @ first


def both_factors(data):
    """R above Q. Q comes to the driver only to be checked."""
    q, r = tsqr(data)
    with q:
        return np.vstack([r, *q.map(np.asarray)])


@common.plain_errors()
def main(argv=None):
    args = common.options(__doc__, f"{inputs.TABLE}, which is left out (default: breast cancer)").parse_args(
        argv
    )
    matrix = inputs.samples(args.file, datasets.load_breast_cancer)[0]
    print(f"{len(matrix):,} rows and {matrix.shape[1]:,} columns")

    answers = summing.race(args, matrix, both_factors, warm_up=both_factors)  # The workers import SciPy.

    q, r = np.linalg.qr(matrix)
    signs = np.sign(r.diagonal())
    oracle, limit = np.vstack([signs[:, None] * r, signs * q]), 1e-13 * np.linalg.cond(r)
    found = common.check(answers, lambda ours: abs(ours - oracle).max() / abs(r).max(), limit, "NumPy")
    q = found[len(r) :]
    print(f"QᵀQ differs from the identity by {abs(q.T @ q - np.eye(len(r))).max():.2g}")


if __name__ == "__main__":
    main()
