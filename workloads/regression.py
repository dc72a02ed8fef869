"""Least squares or logistic regression by gradient descent, checked against scikit-learn."""

import common
import inputs
import numpy as np
import summing
from scipy.sparse.linalg import svds
from sklearn import datasets, linear_model

MOST_STEPS = 20_000


def descend(gradient, size, curvature):
    """Nesterov's gradient descent. The momentum starts again whenever it points uphill."""
    weights = ahead = np.zeros(size)
    age, first = 0, None
    for _ in range(MOST_STEPS):
        slope = gradient(ahead)
        first = first or np.linalg.norm(slope)
        if np.linalg.norm(slope) <= 1e-8 * first:
            return ahead
        new = ahead - slope / curvature
        age = 0 if slope @ (new - weights) > 0 else age + 1
        weights, ahead = new, new + age / (age + 3) * (new - weights)
    raise ValueError(
        f"gradient descent did not converge in {MOST_STEPS:,} steps. Drop near-copies of columns."
    )


def squared_norm(X):
    return svds(X, k=1, tol=1e-2, return_singular_vectors=False, rng=0)[0] ** 2


def least_squares(X, y):
    return descend(lambda w: X.T @ (X @ w - y), X.shape[1], squared_norm(X))


def slope(part, w):
    X, y = part
    return X.T @ (1 / (1 + np.exp(-np.clip(X @ w, -500, 500))) - y)


def logistic(X, data):
    """One sum a step. With a penalty of ‖w‖²/2, which is scikit-learn's C=1."""
    return descend(lambda w: data.sum(slope, w) + w, X.shape[1], squared_norm(X) / 4 + 1)


@common.plain_errors()
def main(argv=None):
    parser = common.options(
        __doc__, f"{inputs.TABLE} (default: diabetes, or breast cancer with --logistic)", unit=0.001
    )
    parser.add_argument("--logistic", action="store_true", help="classify a target that has two values")
    args = parser.parse_args(argv)
    X, y = inputs.samples(args.file, datasets.load_breast_cancer if args.logistic else datasets.load_diabetes)
    if args.logistic:
        classes, y = np.unique(y, return_inverse=True)
        if len(classes) != 2:
            raise ValueError(f"--logistic needs two values in the last column, but it has {len(classes):,}")
        oracle = linear_model.LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    else:
        oracle = linear_model.LinearRegression(fit_intercept=False)
    print(f"{len(X):,} samples of {X.shape[1] - 1:,} features")

    if args.logistic:
        answers = summing.race(args, (X, y), lambda data: logistic(X, data))
    else:
        answers = common.race(args, X, lambda A: least_squares(A, y), transpose=True)

    # Predictions are compared, since dependent columns leave the weights open.
    expected = X @ oracle.fit(X, y).coef_.ravel()
    scale = max(np.linalg.norm(expected), np.linalg.norm(y)) or 1
    weights = common.check(answers, lambda w: np.linalg.norm(X @ w - expected) / scale, 1e-4, "scikit-learn")
    print("Weights of the standardised features, then the intercept:", weights.round(3), sep="\n")


if __name__ == "__main__":
    main()
