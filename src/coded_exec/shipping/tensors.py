"""PyTorch's tensors as raw bytes. PyTorch is optional, so it is imported only by a process that meets a tensor."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from ..buffers import Array


class RawTensor(NamedTuple):
    """NumPy lacks some of PyTorch's dtypes, such as bfloat16, so the entries travel as bytes."""

    content: Array
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "RawTensor":
        """It shares the memory of a dense, contiguous tensor on the CPU."""
        torch = importlib.import_module("torch")
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        # A lone entry counts as contiguous whatever its stride, which a view as bytes would refuse.
        content = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        return cls(content, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))

    def tensor(self) -> Any:
        """A tensor can always be written to, so read-only bytes are copied."""
        torch = importlib.import_module("torch")
        if not isinstance(dtype := getattr(torch, self.dtype, None), torch.dtype):
            raise ValueError(f"this version of PyTorch has no dtype {self.dtype}")
        if not self.content.size:
            return torch.empty(self.shape, dtype=dtype)
        content = self.content if self.content.flags.writeable else np.array(self.content)
        return torch.from_numpy(content).view(dtype).reshape(self.shape)
