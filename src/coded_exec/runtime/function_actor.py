"""The actor that runs a `map` function. It holds no shard, so a loser can simply be killed."""

import os
import traceback
from typing import Any

from ray import cloudpickle

from ..errors import CodedExecError
from .nodes import whereabouts


class Runner:
    def prepare(self, function: Any) -> tuple[int, str, str]:
        """Unpickling imports the function's modules, which must not count as part of an item's time."""
        if home := os.environ.get("CODED_EXEC_HOME"):  # a private Ray runs with a home of its own
            os.environ["HOME"] = home
        self._function = function
        return whereabouts()

    def run(self, item: Any, pickled: bool) -> tuple[bytes, str | None]:
        """The pickled result, or the pickled exception and its traceback.

        Pickling them here makes arrays arrive writable, and independent of Ray's object store.
        """
        try:
            return cloudpickle.dumps(self._function(cloudpickle.loads(item) if pickled else item)), None
        except Exception as error:
            below_here = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, below_here))
            try:
                data = cloudpickle.dumps(error)
                cloudpickle.loads(data)
            except Exception:
                data = cloudpickle.dumps(CodedExecError(f"{type(error).__name__}: {error}"))
            return data, text
