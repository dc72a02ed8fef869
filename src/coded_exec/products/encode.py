"""`Cluster.encode`: chooses the code from the arguments, loads the matrix, and returns a `CodedMatrix`."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ..codes.code import Code
from ..codes.layout import LinearCode, adaptive_code, default_tolerate, layout
from ..engine.context import Context
from ..engine.resident import ResidentData
from ..errors import checked_float, checked_int
from ..scheduling.policies import Policy, policy
from .coded_matrix import CodedMatrix
from .loading import EncodingInputs, check_dense_fit, load, warn_if_crowded
from .matrix_sources import MatrixSource, source_of

if TYPE_CHECKING:
    from ..planning.planner import Plan


class Redundancy(NamedTuple):
    """The arguments of `Cluster.encode` that choose the redundancy, as the user gave them."""

    k: Any
    code: str | LinearCode | None
    backup: Policy | None
    chunks: int
    tolerate: int | None
    probe: float | None
    plan: "Plan | None"


def encode(
    context: Context,
    matrix: object,
    setting: Redundancy,
    options: dict[str, Any],
    name: str,
    transpose: bool,
    progress: bool | None,
    columns: object,
) -> CodedMatrix:
    """`options` holds the user's `dtype`, `tolerance` and `precision`. `Cluster.encode` documents the rest."""
    given_k = setting.k is not None or (
        setting.plan is not None and getattr(setting.plan, "tolerate", 0) is None
    )
    n = len((placement := context.placement_for(given_k)).workers)
    k, named, backup, chunks, tolerate, probe, plan = _planned(setting, n)
    adapts = None
    auto = isinstance(k, str) and k == "auto"
    if probe is not None and not auto:
        raise ValueError("probe= goes with k='auto'")
    if k is None:
        if tolerate is not None:  # It counts for the most workers, and is lowered while there are too few.
            tolerate = checked_int("tolerate", tolerate, 0, context.master.membership.size.most - 1)
        adapts = named, tolerate
        tolerate = (
            default_tolerate(n, context.fullest_host(placement)[1])
            if tolerate is None
            else min(tolerate, n - 1)
        )
        code: Code = adaptive_code(named, n, tolerate, chunks, backup)
        start = None
    elif tolerate is not None and not auto:
        raise ValueError("tolerate= goes with no k, or with k='auto'. A given k tolerates n−k lost workers.")
    else:
        code, start = layout(named, n, n if auto else k, chunks), policy(backup)
    if auto:
        from . import probing

        tolerate = checked_int("tolerate", min(1, n - 1) if tolerate is None else tolerate, 0, n - 1)
        probe = checked_float("probe", 10 if probe is None else probe, positive=True)
        probing.check_plannable(code, policy(backup))
    if columns is None:
        check_dense_fit(context, matrix, code, placement)
    source = source_of(matrix, context.timeout, progress, columns)
    symmetry = source.symmetry()
    sources: list[MatrixSource] = [source, source.transposed()] if transpose and not symmetry else [source]
    inputs = EncodingInputs(sources, options | {"default_code": named is None}, placement, adapts)
    if tolerate is not None and probe is not None:  # Both are set only for k="auto".
        plan = probing.choose(context, name, inputs, code, tolerate, probe)
        code = layout(named, n, plan.k, chunks)
    resident = ResidentData(context, name, start, "matrix")
    products = load(resident, inputs, code)
    warn_if_crowded(context, code, placement)
    return CodedMatrix(resident, products, symmetry, plan)


def _planned(setting: Redundancy, n: int) -> Redundancy:
    """The setting with its plan's choices filled in, if it has a plan."""
    if (plan := setting.plan) is None:
        return setting
    from ..planning.planner import Plan  # Most matrices have no plan, and need not import the planner.

    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from ce.plan(...), not {plan!r:.60}")
    others_given = setting._replace(code=None) != Redundancy(None, None, None, 1, None, None, plan)
    if others_given or (plan.code and setting.code):
        raise ValueError(
            "a plan sets k, backup=, chunks=, tolerate= and any code that it needs. Leave them out."
        )
    if plan.workers != n:
        raise ValueError(
            f"the plan is for {plan.workers} workers, and this cluster has {n}. Plan with workers={n}."
        )
    if plan.tolerate is not None and plan.strategy != "adaptive":
        raise ValueError(f"the plan is for sums. Pass tolerate={plan.tolerate} to scatter.")
    if plan.tolerate is not None:
        return setting._replace(tolerate=plan.tolerate)
    return setting._replace(k=plan.k, code=plan.code or setting.code, backup=plan.backup, chunks=plan.chunks)
