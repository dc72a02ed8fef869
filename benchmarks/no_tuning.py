"""No k against the best fixed k of no more storage, under every model of finite variance in the papers' figures.

No k is simulated on 12 workers with tolerate=6. Each fixed k has the theory's exact mean. No Ray is started.
"""

import tomllib
from pathlib import Path

import numpy as np
from rows import show

import coded_exec as ce

N, TOLERATE, JOBS = 12, 6, 1000
MOST, SHARE = 1.1, 0.9
LAWS = {"exponential": ce.Exponential, "pareto": ce.Pareto, "bimodal": ce.BiModal}


def models():
    figures = tomllib.loads((Path(__file__).parents[1] / "experiments" / "figures.toml").read_text("utf-8"))
    found = []
    for figure in figures["figure"]:
        if figure["kind"] == "tradeoff" and figure["name"].startswith("psw"):
            for curve in (figure["fixed"] | curve for curve in figure["curves"]):
                law, scaling, delta = curve.pop("law"), curve.pop("scaling"), curve.pop("delta", 0)
                found.append(ce.ServiceModel(LAWS[law](**curve), scaling, delta))
        elif figure["kind"] == "growth":
            found.append(ce.ServiceModel(ce.Pareto(figure["minimum"], figure["alpha"]), "additive"))
        elif figure["kind"] == "tails":  # the second paper's, whose times grow in proportion to the work
            found += [ce.ServiceModel(ce.Weibull(1, shape)) for shape in figure["weibull"]]
            found += [ce.ServiceModel(ce.Pareto(1, shape)) for shape in figure["pareto"]]
    return [model for model in dict.fromkeys(found) if model.distribution.tail_index > 2]


def measure():
    ratios = []
    for model in models():
        fixed = {k: ce.expected_time(model, N, k) for k in range(N - TOLERATE, N + 1) if model.allows(N / k)}
        best = min(fixed, key=fixed.get)
        times = (
            np.array([job.elapsed for job in ce.simulate(model, N, jobs=JOBS, tolerate=TOLERATE)])
            / fixed[best]
        )
        ratios.append(times.mean())
        if times.mean() > MOST:
            case = f"no k under {model.distribution}, {model.scaling} scaling, delta={model.delta:g}"
            yield (
                case,
                f"{times.mean():.2f}× ± {2 * times.std() / JOBS**0.5:.2f} the mean at k = {best}",
                "",
                True,
            )
    within = int(np.less_equal(ratios, MOST).sum())
    spread = f"median {np.median(ratios):.2f}×, from {min(ratios):.2f}× to {max(ratios):.2f}×"
    yield (
        f"no k, tolerate={TOLERATE}, under {len(ratios)} simulated models, over the best fixed k of no more storage",
        f"≤ {MOST}× under {within} of them; {spread}",
        f"≤ {MOST}× under {SHARE:.0%}",
        within >= SHARE * len(ratios),
    )


if __name__ == "__main__":
    show(measure())
