"""One of joblib's batches under a checkpoint. Batches differ from run to run, so each task has a key of its own."""

import copy
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from joblib.parallel import BatchedCalls

from ..checkpoints.checkpoint import Checkpoint
from .loop import FunctionLoop


class ResumedBatch:
    def __init__(self, checkpoint: Checkpoint, batch: BatchedCalls, name: str) -> None:
        self._checkpoint, self._batch, self._future = checkpoint, batch, Future[list[object]]()
        functions = {id(task[0]): task[0] for task in batch.items}
        digests = {key: checkpoint.function_digest(_bare_function(each)) for key, each in functions.items()}
        calls = [
            checkpoint.call_digest(digests[id(function)], args, _telling_arguments(function, kwargs))
            for function, args, kwargs in batch.items
        ]
        self._found = checkpoint.look_up(calls, name)
        self._left = [position for position in range(len(calls)) if position not in self._found.results]

    def run(self, send: Callable[[BatchedCalls], Future[Any]], loop: FunctionLoop) -> Future[Any]:
        """Sends the tasks that have no stored result, and gives a future of all the batch's results."""
        if self._left:
            rest = copy.copy(self._batch)
            rest.items, rest._size = [self._batch.items[position] for position in self._left], len(self._left)
            send(rest).add_done_callback(self._ended)
        else:
            # joblib submits its next batch from this future's callback, so completing it here would recurse.
            loop.call_soon(lambda: self._complete([]))
        return self._future

    def _ended(self, sent: Future[list[object]]) -> None:
        if error := CancelledError() if sent.cancelled() else sent.exception():
            self._future.set_exception(error)
        else:
            self._complete(sent.result())

    def _complete(self, computed: list[object]) -> None:
        new, places = dict(zip(self._left, computed, strict=True)), self._found.missing
        self._checkpoint.store([(places[position], new[position]) for position in new if position in places])
        results = self._found.results | new
        self._future.set_result([results[position] for position in range(len(results))])


def _bare_function(function: Any) -> object:
    """scikit-learn wraps each function with the warning filters, which vary with what has been imported so far."""
    if (type(function).__module__, type(function).__name__) != ("sklearn.utils.parallel", "_FuncWrapper"):
        return function
    fields = vars(function)
    raising = [each for each in fields.get("warning_filters", ()) if each[0] == "error"]
    return fields.get("function", function), fields.get("config"), raising


def _telling_arguments(function: object, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what scikit-learn passes only for its messages and callbacks, which includes a random id and a time.

    If there are callbacks it stays in, and so such a fit runs again.
    """
    if not str(getattr(function, "__module__", "")).startswith("sklearn."):
        return kwargs
    unused = {"split_progress", "candidate_progress"}
    if getattr(kwargs.get("callback_ctx"), "_callbacks", None) == []:
        unused |= {"callback_ctx", "caller"}
    return {name: value for name, value in kwargs.items() if name not in unused}
