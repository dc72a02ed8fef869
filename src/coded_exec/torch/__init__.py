"""Data-parallel training of a PyTorch model, in which each step's gradient is one sum over scattered data.

The driver owns all that changes: the weights, the buffers and the optimizer. Workers hold only data and copies, so any
of them may be slow or die, and the step is neither delayed nor discarded.

Start with `parallel.py`, the driver's half. `replica.py` is the worker's half, and how the model gets there.
`sampling.py` says which rows each step takes. docs/training.md is the manual.
"""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("coded_exec.torch needs PyTorch. Install it with: pip install torch") from error

import lazy_loader

# Workers import this package too, and need none of the driver's half.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
