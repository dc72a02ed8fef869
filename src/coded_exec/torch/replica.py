"""A model's copy on a worker, and the functions that run it on a part.

The model is pickled at every step, so a change to its modes, attributes or hooks is seen. But that pickle holds none
of its tensors, so it seldom differs from the last, and then it is not sent. Trainable weights and buffers are a step's
arguments. Frozen weights are in Ray's object store, and the pickle only refers to them.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..backend.primitives import ObjectRef, fetch
from ..buffers import Array
from ..shipping import kinds
from ..shipping.tensors import RawTensor
from ..sums.current_part import this_part
from .sampling import Collate, count_rows, make_batch, seed_generators, shuffled_rows

FOREIGN_GRADIENT = (
    "the loss uses a tensor that requires a gradient but is not one of the model's parameters, and only those get "
    "theirs. To train it, make it an attribute of the model. Otherwise detach it, or use requires_grad_(False)."
)

BufferPlaces = list[tuple[nn.Module, str]]  # the modules that hold one buffer, each with its name there
# These are Counters, since a sum adds those by key and lets a part lack some keys. Their values need not be counts.
Totals = dict[int, Any]


class StepTotals(NamedTuple):
    """What a step sums. Each part's term is weighted by its share of the rows. Keys are positions in the `Replica`."""

    loss: float
    gradients: Totals  # for the weights that the part used
    sparse: Totals  # a count of the parts in which the weight's gradient was sparse
    buffers: Totals  # the new values of those that changed
    changed: Totals  # the share of the rows in which each buffer changed


@dataclass
class Replica:
    model: nn.Module
    weights: list[nn.Parameter]  # the trainable ones, once each even if they are tied
    frozen: list[tuple[nn.Parameter, RawTensor]]
    buffers: list[BufferPlaces]
    seed: int
    autocast: torch.dtype | None
    device: torch.device | None
    collate: Collate | None
    prepared: bool = False  # whether this copy is on its device and has its frozen weights

    @contextlib.contextmanager
    def running(self, weights: Sequence[Array], buffers: Sequence[torch.Tensor]) -> Iterator[None]:
        """Gives the model the driver's weights and fresh buffers, so that nothing is left of any earlier call."""
        if not self.prepared:
            for weight, stored in self.frozen:
                weight.data = stored.tensor()
            self.model.to(self.device)
            self.prepared = True
        for weight, content in zip(self.weights, weights, strict=True):
            if weight.device.type == "cpu":
                np.copyto(RawTensor.of(weight).content, content)
            else:
                weight.data.copy_(torch.from_numpy(content.copy()).view(weight.dtype).view(weight.shape))
        for places, buffer in zip(self.buffers, buffers, strict=True):
            fresh = buffer.to(self.device or "cpu", copy=True)
            for module, name in places:
                module._buffers[name] = fresh
        every = [*self.weights, *(weight for weight, _ in self.frozen)]
        versions = [weight._version for weight in every]
        try:
            yield
        finally:
            for weight in self.weights:
                weight.grad = None
            self.prepared = versions == [weight._version for weight in every]
        if not self.prepared:
            raise ValueError(
                "the model changed one of its weights in place, as Embedding(max_norm=) does, and that would never "
                "reach the driver. Make the change on the driver, after optimizer.step()."
            )

    def call(
        self, function: Callable[..., Any], part: object, rows: Array, arguments: Sequence[object]
    ) -> Any:
        batch = make_batch(part, rows, self.collate, self.device)
        kind = self.device.type if self.device else "cpu"
        try:
            with torch.autocast(kind, self.autocast) if self.autocast else contextlib.nullcontext():
                return function(self.model, batch, *arguments)
        except ValueError as error:
            if len(rows) == 1 and "more than 1 value per channel" in str(error):
                raise ValueError(
                    "BatchNorm normalises within a part, and this step takes only one row of this part. Scatter the "
                    "data with fewer parts=, or choose a batch_size that leaves more rows for an epoch's last step."
                ) from error
            raise


def train_part(
    replica: Replica,
    loss: Callable[..., Any],
    part: object,
    weights: Sequence[Array],
    buffers: Sequence[torch.Tensor],
    step: int,
    epoch: int | None,
    spans: Array,
    *arguments: object,
) -> tuple[object, ...]:
    """`spans` has the first and the end of each part's rows, in the order of `epoch`. None is the part's own order."""
    first, end = spans[this_part().index].tolist()
    totals = StepTotals(0.0, Counter(), Counter(), Counter(), Counter())
    if first == end:
        return tuple(totals)
    rows = (
        np.arange(first, end)
        if epoch is None
        else shuffled_rows(count_rows(part), replica.seed, epoch)[first:end]
    )
    share = (end - first) / int(np.diff(spans).sum())
    with replica.running(weights, buffers), torch.enable_grad():
        seed_generators(replica.seed, step, replica.device)
        value = replica.call(loss, part, rows, arguments)
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            found = (
                f"a tensor of shape {tuple(value.shape)}"
                if isinstance(value, torch.Tensor)
                else repr(type(value))
            )
            raise TypeError(f"loss must return one number as a tensor, the mean over the batch, not {found}")
        if value.requires_grad:
            (share * value.to(torch.promote_types(value.dtype, torch.float32))).backward()
        for index, weight in enumerate(replica.weights):
            if (gradient := weight.grad) is not None:
                totals.gradients[index] = gradient.to_dense()
                totals.sparse[index] = gradient.is_sparse
        for index, ((module, name), *_) in enumerate(replica.buffers):
            if not torch.equal(now := module.get_buffer(name).detach().cpu(), buffers[index]):
                totals.buffers[index] = share * now.to(torch.promote_types(now.dtype, torch.float64))
                totals.changed[index] = share
    return tuple(totals._replace(loss=share * value.item()))  # A plain tuple travels with no pickle.


def evaluate_part(
    replica: Replica,
    metric: Callable[..., Any],
    part: object,
    weights: Sequence[Array],
    buffers: Sequence[torch.Tensor],
    batch_size: int | None,
) -> Totals:
    """The metric's sum over the part, under the key 0. An empty part has no such key, and so adds nothing."""
    rows, total = np.arange(count_rows(part)), kinds.NOTHING
    with replica.running(weights, buffers), torch.no_grad():
        replica.model.eval()
        seed_generators(replica.seed, -1, replica.device)
        for first in range(0, len(rows), batch_size or len(rows) or 1):
            value = replica.call(metric, part, rows[first:][:batch_size], ())
            total = kinds.accumulate(total, value, this_part().index, copy=True)
    return Counter() if total is kinds.NOTHING else Counter({0: total})


def fetch_stored(reference: ObjectRef) -> list[RawTensor]:
    return fetch(reference)


def foreign_tensor(content: torch.Tensor) -> torch.Tensor:
    """What a tensor outside the model unpickles as, if it requires a gradient.

    It is refused only once a gradient reaches it, so that a teacher model may run under `no_grad`.
    """

    def refuse(gradient: torch.Tensor) -> None:
        raise ValueError(FOREIGN_GRADIENT)

    content.requires_grad_().register_hook(refuse)
    return content


def empty_tensor(
    shape: Sequence[int], dtype: torch.dtype, cls: type, trainable: bool, attributes: dict[str, object]
) -> object:
    """What a weight or a buffer unpickles as. `Replica.running` fills it."""
    tensor: torch.Tensor = torch.Tensor._make_subclass(cls, torch.empty(shape, dtype=dtype), trainable)
    vars(tensor).update(attributes)
    return tensor
