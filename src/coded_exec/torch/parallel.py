"""`DataParallel`: it sends a step's weights to the workers, and puts the summed gradient in the driver's model."""

import math
from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from ..backend.objects import store
from ..backend.primitives import ObjectRef
from ..errors import checked_int
from ..shipping import kinds
from ..shipping.packing import Packer
from ..shipping.pickling import Deferred
from ..shipping.tensors import RawTensor
from ..sums.scattered import Scattered
from .replica import (
    FOREIGN_GRADIENT,
    BufferPlaces,
    Replica,
    StepTotals,
    empty_tensor,
    evaluate_part,
    fetch_stored,
    foreign_tensor,
    train_part,
)
from .sampling import Collate, count_rows, rows_taken


class DataParallel:
    """Computes a model's gradient over scattered data, exactly, without waiting for a slow or dead worker.

    Args:
        model: It stays on the driver, with the optimizer. The workers run copies of it.
        data: Scattered tensors or arrays, alone or in a tuple or dict, or a scattered map-style `Dataset`.
        loss: `loss(model, batch)` gives the mean loss over a batch, which has the data's structure.
        batch_size: The rows of a step, over all the parts. By default, all the rows.
        seed: With the step's number and the part, it decides the batches, dropout and other random draws.
        autocast: A dtype, such as `torch.bfloat16`, in which the workers run `loss` under `torch.autocast`.
        device: The workers move the model and each batch there. Give the cluster `ray_options={"num_gpus": 1}`.
        collate_fn: Makes a batch from a list of samples. By default PyTorch's `default_collate`.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Scattered,
        loss: Callable[..., torch.Tensor],
        *,
        batch_size: int | None = None,
        seed: int = 0,
        autocast: torch.dtype | None = None,
        device: torch.device | str | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {model!r:.60}")
        _require_scattered("data", data)
        if not callable(loss) or isinstance(loss, nn.modules.loss._Loss):
            raise TypeError(f"loss must be a function of the model and a batch, not {loss!r:.60}")
        if autocast is not None and not isinstance(autocast, torch.dtype):
            raise TypeError(f"autocast must be a dtype such as torch.bfloat16, not {autocast!r}")
        self._model, self._data, self._loss = model, data, loss
        self._batch_size = None if batch_size is None else checked_int("batch_size", batch_size)
        self._options = (
            checked_int("seed", seed, 0),
            autocast,
            None if device is None else torch.device(device),
            collate_fn,
        )
        self._sizes: list[int] = data.map(count_rows)  # This also has the workers import PyTorch.
        if not sum(self._sizes):
            raise ValueError("the data has no rows")
        # The frozen weights as they were last stored: each one's identity and version, and the reference to them all.
        self._stored: tuple[list[tuple[int, int, int]], ObjectRef] | None = None
        # Those weights and their memory, so that no others get their addresses.
        self._pinned: list[object] = []

    @property
    def steps_per_epoch(self) -> int:
        """The steps that take each row once. Epoch e begins with step e × this."""
        return math.ceil(sum(self._sizes) / self._batch_size) if self._batch_size else 1

    def backward(self, step: int, *args: object) -> float:
        """Does what `loss(model, batch, *args).backward()` would on this step's batch, and returns the mean loss."""
        step, rows = checked_int("step", step, 0), sum(self._sizes)
        if any(tensor.requires_grad for tensor in kinds.tensors(args)):
            raise ValueError(FOREIGN_GRADIENT)
        size = self._batch_size or rows
        epoch, place = divmod(step, self.steps_per_epoch)
        # A part's batch is the rows that it gives between the start of this step and the start of the next.
        spans = np.array([rows_taken(self._sizes, min(count * size, rows)) for count in (place, place + 1)]).T
        shuffle = epoch if size < rows else None  # A batch of all the rows needs no shuffling.
        replica, found = self._sum(self._data, train_part, self._loss, step, shuffle, spans, *args)
        totals = StepTotals(*found)
        if replica.weights and not totals.gradients:
            raise ValueError(
                "the loss depends on none of the model's trainable weights. Use the model that loss is given."
            )
        with torch.no_grad():
            for index, summed in totals.gradients.items():
                weight = replica.weights[index]
                gradient = summed.to(weight.device, weight.dtype)
                gradient = gradient.to_sparse(1) if totals.sparse[index] else gradient
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
            for index, summed in totals.buffers.items():
                _update_buffer(replica.buffers[index], summed, totals.changed[index])
        return totals.loss

    def evaluate(self, metric: Callable[..., Any], held_out: Scattered) -> Any:
        """The sum of `metric(model, batch)` over all the rows of `held_out`, in eval mode and with no gradients."""
        _require_scattered("held_out", held_out)
        # A batch is as large as a part's batch in training, so that it fits in memory as that does.
        each = self._batch_size and math.ceil(self._batch_size / len(self._data))
        _, found = self._sum(held_out, evaluate_part, metric, each)
        if not found:
            raise ValueError("held_out has no rows")
        return found[0]

    def _sum(
        self, data: Scattered, run: Callable[..., object], function: object, *args: object
    ) -> tuple[Replica, Any]:
        """Sums `run(replica, function, part, weights, buffers, *args)`, for the model as it is now.

        The replica that is returned holds the driver's own tensors, in the order by which the totals number them.
        """
        weights: list[nn.Parameter] = []
        frozen: list[nn.Parameter] = []
        buffers: dict[torch.Tensor, BufferPlaces] = {}
        for name, weight in self._model.named_parameters():
            if nn.parameter.is_lazy(weight):
                raise ValueError(
                    f"the weight {name} has no shape yet. Call the model once on the driver first."
                )
            (weights if weight.requires_grad else frozen).append(weight)
        for module in self._model.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    buffers.setdefault(buffer, []).append((module, name))
        replica = Replica(
            self._model, weights, self._with_contents(frozen), list(buffers.values()), *self._options
        )
        values = (
            [RawTensor.of(weight).content for weight in weights],
            [buffer.detach().cpu() for buffer in buffers],
        )
        packer = _ModelPacker(weights, [*frozen, *buffers])
        return replica, data._sum_with(packer, partial(run, replica, function), *values, *args)

    def _with_contents(self, frozen: list[nn.Parameter]) -> list[tuple[nn.Parameter, Any]]:
        """Pairs each frozen weight with something that unpickles as its content, which is stored only if it is new."""
        if not frozen:
            return []
        versions = [(id(weight), weight.data_ptr(), weight._version) for weight in frozen]
        if self._stored is None or self._stored[0] != versions:
            self._stored = versions, store([RawTensor.of(weight) for weight in frozen])
            self._pinned = [(weight, weight.data) for weight in frozen]
        contents = Deferred(fetch_stored, self._stored[1])
        return [(weight, Deferred(getitem, contents, index)) for index, weight in enumerate(frozen)]


class _ModelPacker(Packer):
    """Pickles a model's tensors without their contents. Only trainable weights keep their shape, to be copied into."""

    what = "the model, or the loss,"

    def __init__(self, weights: list[nn.Parameter], others: list[torch.Tensor]) -> None:
        super().__init__()
        self._shapes = {id(each): (0,) for each in others} | {id(each): tuple(each.shape) for each in weights}

    def reduce_instance(self, kind: type, value: Any) -> object:
        if (shape := self._shapes.get(id(value))) is not None:
            return empty_tensor, (shape, value.dtype, kind, value.requires_grad, vars(value))
        if issubclass(kind, torch.Tensor) and value.requires_grad:
            return foreign_tensor, (value.detach(),)
        if issubclass(kind, nn.Module) and parametrize.is_parametrized(value):
            # PyTorch refuses to pickle such a module, since its class is made at run time. We can send the class.
            return object.__new__, (kind,), vars(value)
        return super().reduce_instance(kind, value)


def _update_buffer(places: BufferPlaces, summed: torch.Tensor, share: float) -> None:
    """Sets a buffer to its mean over the rows. `summed` covers the `share` of them in which it changed."""
    buffer = places[0][0].get_buffer(places[0][1])
    mean = summed if math.isclose(share, 1) else summed + (1 - share) * buffer.cpu()
    mean = mean if buffer.is_floating_point() or buffer.is_complex() else mean.round()
    if mean.shape == buffer.shape:
        buffer.copy_(mean)
    else:
        buffer.data = mean.to(buffer)


def _require_scattered(name: str, data: object) -> None:
    if not isinstance(data, Scattered):
        raise TypeError(f"{name} must come from cluster.scatter(...), not be {data!r:.60}")
