"""Solves Ax = b by preconditioned conjugate gradients, checked against SuperLU's direct solution."""

import common
import inputs
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LaplacianNd, cg, spsolve

import coded_exec as ce


def solve(A, b, diagonal):
    x, unfinished = cg(A, b, rtol=1e-9, M=sparse.diags_array(1 / diagonal))
    if unfinished:
        raise ValueError(f"cg did not converge in {unfinished:,} steps. Is the matrix positive definite?")
    return x


@common.plain_errors()
def main(argv=None):
    file = "a symmetric positive definite matrix (default: Poisson's equation on a 100 x 100 grid)"
    parser = common.options(__doc__, file, unit=0.002)
    parser.add_argument("--rhs", help="a file with b as one row or column (default: all ones)")
    args = parser.parse_args(argv)
    if args.file is None:
        matrix = -1.0 * LaplacianNd((100, 100), boundary_conditions="dirichlet").tosparse().tocsr()
    else:
        matrix = inputs.symmetric(args.file)
    size, diagonal = matrix.shape[0], matrix.diagonal().real
    if diagonal.min() <= 0:
        raise ValueError(f"{args.file} is not positive definite: its diagonal holds {diagonal.min():g}")
    b = np.ones((size, 1)) if args.rhs is None else sparse.csr_array(ce.read_matrix(args.rhs)).toarray()
    if sorted(b.shape) != [1, size] or not b.any():
        raise ValueError(f"{args.rhs} must hold one row or column of {size:,} numbers, not all of them 0")
    b = b.ravel()
    print(f"{size:,} unknowns")

    answers = common.race(args, matrix, lambda A: solve(A, b, diagonal))

    def energy(x):  # the norm in which cg minimises the error
        return abs(np.vdot(x, matrix @ x)) ** 0.5

    expected = spsolve(sparse.csc_array(matrix), b)
    x = common.check(answers, lambda x: energy(x - expected) / energy(expected), 1e-6, "SuperLU")
    print(f"Relative residual: {np.linalg.norm(matrix @ x - b) / np.linalg.norm(b):.1e}")


if __name__ == "__main__":
    main()
