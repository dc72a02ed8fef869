"""Single calls, each with a future: those of `Executor.submit`, and joblib's batches."""

import logging
import pickle
from concurrent.futures import CancelledError, Future
from typing import Any

from ..shipping.packing import Packer
from ..shipping.pickling import SCALAR_TYPES
from .loop import FunctionLoop
from .workload import Failure, FunctionWorkload, Item


class FutureWorkload(FunctionWorkload):
    """The calls of one function. An item's tag is its future and its weight, the number of calls that it stands for."""

    reclaimable = True

    def submit(
        self, loop: FunctionLoop, number: int, value: Any, weight: int = 1, packer: Packer | None = None
    ) -> Future[Any]:
        """`value` is (args, kwargs), unless the caller brings its own `packer` for something else."""
        future: Future[Any] = Future()
        if self.resumption:
            self.resumption.note(number, *value)
        # Plain numbers need none of the packer's care, which would be most of a small call's cost.
        if packer is None and not value[1] and SCALAR_TYPES.issuperset(map(type, value[0])):
            loop.add(self, (number, pickle.dumps(value), (future, weight), None))
            return future
        try:
            packed = self.pack(value, packer := packer or Packer())
        except Exception as error:
            loop.reject(self, (number, None, (future, weight), None), error)
        else:
            # A large argument stays in the object store until the next call, which may well pass it again.
            self._last_held = packer.held
            loop.add(self, (number, packed, (future, weight), packer.held))
        return future

    def admit(self, items: list[Item]) -> list[Item]:
        return [item for item in items if item[2][0].set_running_or_notify_cancel()]

    def count_calls(self, items: list[Item]) -> int:
        return sum([item[2][1] for item in items])

    def deliver(self, items: list[Item], results: list[Any]) -> None:
        for (_, _, (future, _), _), result in zip(items, results, strict=True):
            try:
                _complete(future, result)
            except BaseException:  # a callback raised SystemExit or the like, which must not end the loop
                logging.getLogger("coded_exec").exception("a future's callback failed")


def _complete(future: Future[object], result: object) -> None:
    if type(result) is not Failure:
        future.set_result(result)
        return
    if not future.running():  # it never started, so it has yet to pass through a future's earlier states
        if not result.own and isinstance(result.error, CancelledError):
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return
    future.set_exception(result.error)
