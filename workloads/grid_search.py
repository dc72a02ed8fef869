"""scikit-learn's GridSearchCV on the joblib back end, checked against the same search in one process."""

import common
import inputs
import joblib
from sklearn.datasets import load_diabetes
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVR

import coded_exec as ce

GRID = {"C": [0.1, 1, 10, 100], "gamma": [0.003, 0.01, 0.03, 0.1]}
FOLDS, MOST_ROWS = 5, 3000  # a fit's time grows with the square of the rows


@common.plain_errors()
def main(argv=None):
    parser = common.options(__doc__, f"{inputs.TABLE} (default: diabetes)", unit=0.1, coded=False)
    parser.set_defaults(workers=4)
    args = parser.parse_args(argv)
    X, y = (values[:MOST_ROWS] for values in inputs.samples(args.file, load_diabetes))
    print(f"{FOLDS * len(GRID['C']) * len(GRID['gamma'])} fits on {len(X):,} samples")

    def search(grid=GRID):
        return GridSearchCV(SVR(), grid, cv=FOLDS, scoring="neg_mean_squared_error", error_score="raise").fit(
            X, y
        )

    expected = search().cv_results_["mean_test_score"]
    ce.register_joblib(address=args.address, log=args.log, stragglers=common.stragglers(args))
    answers, times = {}, {}
    for name, backup in {"without backups": None, "with backups": ce.Speculative()}.items():
        with joblib.parallel_config(backend="coded_exec", n_jobs=args.workers, backup=backup):
            search({"C": GRID["C"]})  # the first call pays for starting the processes
            with common.timed(times, name):
                answers[name] = search()
    common.compare(times["with backups"], times["without backups"])

    def error(found):
        return abs(found.cv_results_["mean_test_score"] - expected).max() / (abs(expected).max() or 1)

    print(f"The best parameters are {common.check(answers, error, 1e-9, 'one process').best_params_}")


if __name__ == "__main__":
    main()
