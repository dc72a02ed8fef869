"""A checkpoint as an executor uses it: it digests each call, looks it up, and stores what it then gives."""

import contextlib
import hashlib
import logging
import os
import pickle
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from ..backend.primitives import ActorHandle, ObjectRef
from ..errors import CodedExecError, summary
from ..shipping.packing import StoredBuffer
from ..shipping.pickling import CACHED_FUNCTION_TYPE, PROTOCOL, Pickler
from .code_digests import DIGEST_SIZE
from .database import MAX_RESULT_BYTES, Database, opened
from .digests import PLAIN_TYPES, Digest, Digester, NotStorable, combined, plain_bytes

Stale = Literal["raise", "keep", "redo"]
_logger = logging.getLogger("coded_exec")


class Found(NamedTuple):
    """What a checkpoint has for some calls, each of which is named by its position among them."""

    results: dict[int, Any]
    missing: dict[int, tuple[bytes, bytes]]  # the key and the code's digest under which to store a result
    size: int  # the bytes of the results


def checked_stale(stale: object) -> Stale:
    if stale not in get_args(Stale):
        raise ValueError(f"stale must be 'raise', 'keep' or 'redo', not {stale!r}")
    return stale  # type: ignore[return-value]


def checkpoint_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be a file's path, not {path!r:.60}")
    return os.path.abspath(path)


@contextlib.contextmanager
def open_checkpoint(path: str | os.PathLike[str], stale: Stale) -> Iterator["Checkpoint"]:
    with opened(checkpoint_path(path)) as database:
        checkpoint = Checkpoint(database, stale)
        try:
            yield checkpoint
        finally:
            checkpoint.report()


class Checkpoint:
    """For any thread. A digest of None stands for a call that cannot be stored, and is always computed."""

    def __init__(self, database: Database, stale: Stale) -> None:
        self._database, self._stale = database, stale
        self._reused = self._reported = 0
        self._warned: set[str] = set()
        self._kept: list[StoredBuffer] = []  # the last call's large buffers, which the next may well have too
        self.include_initializer(None)

    def include_initializer(self, initializer: object) -> None:
        """Any call may depend on what the initializer sets, so it is part of every key."""
        self._initializer = self._digest(initializer)

    def function_digest(self, function: object) -> Digest | None:
        digest = self._initializer and self._digest(function)
        return combined(b"function", [digest, self._initializer]) if digest and self._initializer else None

    def call_digest(
        self, function: Digest | None, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> Digest | None:
        if function is None:
            return None
        if not kwargs and PLAIN_TYPES.issuperset(map(type, args)):
            values = hashlib.blake2b(function[:DIGEST_SIZE] + plain_bytes(args), digest_size=DIGEST_SIZE)
            return values.digest() + function[DIGEST_SIZE:]
        arguments = self._digest((args, kwargs))
        return arguments and combined(b"call", [function, arguments])

    def look_up(self, digests: Sequence[Digest | None], name: str) -> Found:
        """Counts these calls of the function called `name`. It raises if one is stale, and `stale` says to."""
        known = {position: digest for position, digest in enumerate(digests) if digest}
        keys = self._database.keys([digest[:DIGEST_SIZE] for digest in known.values()]) or []
        rows, results, missing, size = self._database.find(keys), {}, {}, 0
        for (position, digest), key in zip(known.items(), keys, strict=False):
            code = digest[DIGEST_SIZE:]
            if (row := rows.pop(key, None)) and (row[1] == code or self._keeps_stale(name)):
                try:
                    results[position], size = pickle.loads(row[2]), size + len(row[2])
                    continue
                except Exception as error:
                    self._warn(
                        "load", f"a stored result no longer loads ({summary(error)}), so it is computed again"
                    )
            missing[position] = key, code
        self._reused += len(results)
        return Found(results, missing, size)

    def store(self, results: Sequence[tuple[tuple[bytes, bytes], object]]) -> None:
        """Takes results, each after its entry of `Found.missing`. It copies them now, as a caller may change them."""
        rows = []
        for (key, code), result in results:
            try:
                data = (
                    pickle.dumps(result, PROTOCOL) if type(result) in PLAIN_TYPES else _ByName().dumps(result)
                )
                if len(data) > MAX_RESULT_BYTES:
                    raise NotStorable(f"it passes the limit of {MAX_RESULT_BYTES / 1e6:.0f} MB")
                rows.append((key, code, data))
            except Exception as error:
                self._warn(
                    "store", f"a result cannot be stored ({_why(error)}), so the next run computes it again"
                )
        self._database.add(rows)

    def report(self) -> None:
        """Says how many results have been reused since it last did, if any."""
        reused, self._reported = self._reused - self._reported, self._reused
        if reused:
            # This is no trouble, but a lower level would not be shown, and skipped work must not go unnoticed.
            _logger.warning(
                f"reused {reused:,} result{'s' * (reused != 1)} from the checkpoint {self._database.path}"
            )

    def _keeps_stale(self, name: str) -> bool:
        if self._stale == "raise":
            raise CodedExecError(
                f"the checkpoint {self._database.path} has results of {name} from other code: it, or a function or "
                "class of yours that it uses, has been edited, or Python's version has changed. Pass stale='keep' to "
                "use those results, or stale='redo' to compute them again."
            )
        return self._stale == "keep"

    def _digest(self, value: object) -> Digest | None:
        try:
            digest = (digester := Digester()).digest(value)
            self._kept = digester.stored or self._kept
            return digest
        except Exception as error:
            self._warn("digest", f"a call is not stored ({_why(error)}), so the next run computes it again")
            return None

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _logger.warning(f"checkpoint {self._database.path}: {message}")


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, NotStorable) else summary(error)


class _ByName(Pickler[None]):
    """Pickles a result for another run of the program, in which its classes are that run's own, and not copies."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType | type | CACHED_FUNCTION_TYPE):
            return NotImplemented
        if isinstance(value, ObjectRef | ActorHandle):
            raise NotStorable("it holds one of Ray's references, which means nothing to another run")
        return self.reduce_instance(type(value), value)
