"""A benchmark's `measure()` gives rows of (case, measured, target, whether the target is met)."""


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def at_most(case, ours, theirs, peer, target):
    """With no target, the row is only for information."""
    measured = f"{ours / theirs:.3g}× {peer} ({duration(ours)} against {duration(theirs)})"
    return case, measured, f"≤ {target:g}×" if target else "", not target or ours <= target * theirs


def faster(case, ours, theirs, peer, target):
    measured = f"{theirs / ours:.3g}× faster than {peer} ({duration(ours)} against {duration(theirs)})"
    return case, measured, f"≥ {target:g}×" if target else "", not target or theirs >= target * ours


def show(rows):
    for case, measured, target, met in rows:
        print(f"| {case} | {measured} | {target}{'' if met else ', MISSED'} |", flush=True)
