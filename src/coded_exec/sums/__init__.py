"""Exact sums of a user's function over the parts of some data, each of which several workers hold.

Every worker starts on its own share of the parts. If one is late, others that hold copies of its parts compute them.
The results are always added in the same order, so the sum has the same bits whoever answers.

Start with `scattered.py`, the driver's half, and then read `parts_kernel.py`, the worker's half. Beside them:

    arranging.py       lays the parts on the workers, again whenever those change
    storing.py         puts the parts where their holders can fetch them
    bundles.py         the order of addition
    folds.py           the ways in which results come together: added, combined, listed or kept
    splitting.py       takes a result's large arrays out, for a chain to add
    transforms.py      turns kept results into new data
    current_part.py    `this_part()`
    turns.py           keeps a sum and a `load` that need different environments from running at once
    fingerprints.py    notices that a part's file has changed between two loads
    gram.py            with gram_kernel.py, the two halves of one ready-made sum
"""
