"""Cuts one of PyTorch's map-style datasets into parts. PyTorch is never imported: whoever has a dataset has done so."""

import sys
from functools import partial
from typing import Any

from ..backend.objects import pickled_size
from .cutting import even_runs
from .parts import Part


def is_torch_dataset(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.utils.data"), "Dataset", ()))


def dataset_parts(dataset: Any, count: int) -> list[Part]:
    """Each part is a dataset too. One that only wraps tensors is cut. Any other goes to every worker whole, once."""
    classes = sys.modules["torch.utils.data"]
    if isinstance(dataset, classes.IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            "scatter needs a map-style Dataset, with __len__ and __getitem__, so that any worker can read any row. "
            "Give it a list of shards with load= instead."
        )
    runs = even_runs(len(dataset), count)
    if type(dataset) is classes.TensorDataset:
        cuts = [[tensor[run].clone() for tensor in dataset.tensors] for run in runs]
        return [
            Part(classes.TensorDataset(*cut), sum(tensor.nbytes for tensor in cut), rows=run)
            for cut, run in zip(cuts, runs, strict=True)
        ]
    whole = Part(dataset, pickled_size(dataset))
    return [
        Part(
            whole,
            whole.nbytes // len(runs),
            rows=run,
            pick=partial(classes.Subset, indices=range(run.start, run.stop)),
        )
        for run in runs
    ]
