"""Arithmetic in finite fields, with one kind of field in each file.

`prime.py` and `binary.py` have compiled kernels, and `general.py` serves every other field with NumPy. Each
implements `Field` from `codes/finite.py`, which is the place to start.
"""
