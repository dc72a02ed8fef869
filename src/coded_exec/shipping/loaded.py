"""A serialized function as a worker keeps it: unpickled once, and ready to take its turn with others."""

import contextlib
import mmap
import os
import tempfile
from itertools import accumulate
from typing import Any

from ..backend.primitives import fetch
from ..errors import CodedExecError, summary
from . import pickling
from .functions import SerializedFunction, apply_environment
from .modules import importer
from .namespaces import Scope
from .per_process import raised_by_factory
from .pickling import SplitPickle

_in_force = object()  # the token of the function whose driver's environment this process has now


class LoadedFunction:
    """What the function captures lives on from call to call, until the user's modules are reloaded."""

    def __init__(self, serialized: SerializedFunction) -> None:
        self.serialized = serialized
        self.scope = Scope()  # Arguments are unpickled in it too, so that they share the function's globals.
        self._token = object()
        self._kept: tuple[object, ...] = ()  # the function, once it is unpickled
        self._generation = -1  # of the user's modules, when the function was unpickled
        self._pristine: _PristineBuffers | None = None

    def follow_driver(self) -> None:
        """Puts in force the folder, environment and modules that the driver had when it sent this function."""
        global _in_force
        if _in_force is not self._token:
            _in_force = None
            apply_environment(self.serialized.driver)
            _in_force = self._token

    def get(self) -> Any:
        """The function, with this process ready to run it."""
        self._enter()
        if not self._kept:
            self._kept = (self._load(copy_on_write=False),)
        return self._kept[0]

    def copy(self, own_globals: bool) -> Any:
        """A copy for one use, with nothing left of what calls have done to a partial's arguments or to an object.

        The globals that it uses live on, as a plain function's do, unless it is to have its own.
        """
        self._enter(afresh=own_globals)
        return self._load(copy_on_write=True)

    def _enter(self, afresh: bool = False) -> None:
        self.follow_driver()
        if afresh or self._generation != importer().generation:
            self.scope, self._kept, self._generation = Scope(), (), importer().generation
        self.scope.enter()

    def _load(self, copy_on_write: bool) -> Any:
        content = self.serialized.content
        try:
            with self.scope:
                if copy_on_write and isinstance(content, SplitPickle) and content.buffers:
                    self._pristine = self._pristine or _PristineBuffers(fetch(content.buffers))
                    function = pickling.loads_with(content, self._pristine.copies())
                else:
                    function = pickling.loads(content, share=True)
        except Exception as error:
            self._generation = -1  # The scope may hold half of it.
            if raised_by_factory(error):
                raise
            raise CodedExecError(
                f"a worker cannot load the function: {summary(error).rstrip('.')}. "
                "Every node needs the packages that it imports."
            ) from error
        self.scope.settle()
        return function


class _PristineBuffers:
    """Gives copies of a function's large buffers for next to nothing, as private maps of one file.

    The system copies a page only if it is written to. A plain copy of 50 MB would take as long as a whole batch.
    """

    def __init__(self, buffers: list[Any]) -> None:
        self._buffers = buffers
        self._spans = {}  # where each buffer is in the file, unless it is so large that it is shared
        sizes = [
            0 if pickling.is_shared(each) else each.nbytes + -each.nbytes % mmap.PAGESIZE for each in buffers
        ]
        with contextlib.suppress(OSError):  # With no room for the file, plain copies have to do.
            in_memory = hasattr(os, "memfd_create")
            self._file = open(os.memfd_create("coded-exec"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
            spans = {
                i: slice(at, at + buffers[i].nbytes)
                for i, at in enumerate(accumulate([0, *sizes[:-1]]))
                if sizes[i]
            }
            for index, span in spans.items():
                self._file.seek(span.start)
                self._file.write(buffers[index])
            self._file.flush()
            self._spans = spans

    def copies(self) -> list[object]:
        if not self._spans:
            return [each if pickling.is_shared(each) else each.copy() for each in self._buffers]
        whole = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))
        return [whole[self._spans[i]] if i in self._spans else each for i, each in enumerate(self._buffers)]

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._file.close()
