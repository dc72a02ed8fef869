"""The algebra of coded computation: which pieces a job has, and how a matrix is encoded and its products decoded.

Nothing here knows of Ray, workers' timing or the network. There are two layers:

- A `Code` (`code.py`) says which pieces there are, who holds each, and which sets of them finish a job. It is all
  that the scheduler, the simulator and the theory use. `layout.py` makes one from the user's arguments. The codes
  are in `kinds/`, `linear.py`, `striped.py` and `replicated.py`.
- A `Scheme` (`scheme.py`) applies a code to one matrix. It makes the workers' shards (`shard.py`), and the
  `Codec` with which the driver decodes. `encoding.py` chooses among the three kinds of arithmetic: floating point
  (`real.py`), a finite field (`finite.py`, `fields/`) and exact integers (`integers.py`).

Start with `code.py`, and then `encoding.py`.

A *block* is a slice of the matrix's rows, and a *piece* is a copy of one block or a linear combination (a
*mixture*) of several. A *stripe* is a set of blocks that are coded together, with their pieces. A *shard* is all
the pieces that one worker holds.
"""
