"""Exact sums of a user's function over the parts of some data, each of which several workers hold.

Every worker starts on its own share of the parts. If one is late, others that hold copies of its parts compute them.
The results are always added in the same order, so the sum has the same bits whoever answers.

Start with `scattered.py`, the driver's half. `parts_kernel.py` is the worker's half. `gram.py` and `gram_kernel.py`
are the two halves of one ready-made sum.
"""
