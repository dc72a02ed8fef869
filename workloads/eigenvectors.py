"""The leading eigenvectors of a symmetric matrix by SciPy's eigsh, checked against LAPACK."""

import common
import inputs
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import eigsh
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel

MOST_DENSE = 6000  # rows. LAPACK needs the matrix dense, and its time grows with their cube.


def leading(A, count):
    """The largest eigenvalues, in rising order, and their vectors."""
    values, vectors = eigsh(A, count, which="LA", tol=1e-10, v0=np.random.default_rng(0).random(A.shape[0]))
    order = values.argsort()
    return values[order], vectors[:, order]


@common.plain_errors()
def main(argv=None):
    parser = common.options(__doc__, "a symmetric matrix (default: a kernel of digits)")
    parser.add_argument("--count", type=common.count, default=6, help="how many eigenvectors (default: 6)")
    args = parser.parse_args(argv)
    matrix = rbf_kernel(load_digits().data, gamma=1e-3) if args.file is None else inputs.symmetric(args.file)
    size = matrix.shape[0]
    if args.count > size - 2:
        raise ValueError(f"--count must be at least 2 below the matrix's {size:,} rows, not {args.count}")
    if not abs(matrix).max():
        raise ValueError(f"{args.file} holds only zeros, so no eigenvector leads")
    print(f"{args.count} eigenvectors of {size:,} entries")

    answers = common.race(args, matrix, lambda A: leading(A, args.count))

    if size <= MOST_DENSE:
        dense = matrix.toarray() if sparse.issparse(matrix) else matrix
        oracle, expected = "LAPACK", np.linalg.eigvalsh(dense)[-args.count :]
    else:
        oracle, expected = "eigsh on the plain matrix", leading(matrix, args.count)[0]

    def error(answer):
        values, vectors = answer
        residuals = np.linalg.norm(matrix @ vectors - vectors * expected, axis=0)
        return (abs(values - expected) + residuals).max() / max(abs(expected).max(), abs(matrix).max())

    values, _ = common.check(answers, error, 1e-8, oracle)
    print("Eigenvalues:", *(f"{value:.7g}" for value in values[::-1]))


if __name__ == "__main__":
    main()
