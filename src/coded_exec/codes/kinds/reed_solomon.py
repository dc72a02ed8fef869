"""The exact MDS code. It has no real generator: its arithmetic is in `codes/finite.py` and `codes/integers.py`."""

from ..code import Code


class ReedSolomon(Code):
    name = "reed-solomon"
    exact = in_fields = True


CODE = ReedSolomon
