"""Digests of Python code that ignore its position in the file, its comments and its docstrings."""

import dis
import functools
import hashlib
import itertools
import sys
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name

from ..shipping.modules import file_of, is_library, modified_at
from ..shipping.pickling import nested_code

DIGEST_SIZE = 16  # bytes


def hashed(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_SIZE).digest()


def is_users_module(name: object) -> bool:
    """Whether the module is the main script or another of the user's own, and not an installed library."""
    return name == "__main__" or _is_users_file(file_of(sys.modules.get(str(name))))


@functools.lru_cache(4096)
def _is_users_file(file: str) -> bool:
    return file.endswith(".py") and not is_library(file)


@functools.lru_cache(1024)
def code_digest(code: types.CodeType) -> bytes:
    instructions = [op for op in dis.get_instructions(code) if op.opname not in ("NOP", "EXTENDED_ARG")]
    # Jumps are given by instruction, since the two kinds that are left out come and go with the layout.
    offsets = [op.offset for op in instructions]

    def position(offset: int) -> int:
        return sum(each < offset for each in offsets)

    steps = [
        (op.opname, position(op.argval) if op.opcode in dis.hasjrel else _argument(op))
        for op, following in itertools.pairwise([*instructions, instructions[0]])
        if (following.opname, following.argval) not in _POSITION_AND_DOCSTRING
    ]
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = [(position(each.start), position(each.end), position(each.target)) for each in entries]
    flags = code.co_flags & _CALLING_FLAGS
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames, flags
    return hashed(ascii((signature, steps, handlers)).encode())


_POSITION_AND_DOCSTRING = ("STORE_NAME", "__firstlineno__"), ("STORE_NAME", "__doc__")
_CALLING_FLAGS = 0x4 | 0x8 | 0x20 | 0x80 | 0x200  # *args, **kwargs, and the kinds of generator and coroutine


def _argument(op: dis.Instruction) -> object:
    return _constant(op.argval) if op.opcode in dis.hasconst else (op.argval, op.argrepr)


def _constant(value: object) -> object:
    if isinstance(value, types.CodeType):
        return code_digest(value)
    if isinstance(value, frozenset):  # Its order depends on the process's hash seed.
        return "frozenset", sorted(ascii(_constant(each)) for each in value)
    if type(value) is int:  # Python refuses to write a very long one in decimal.
        return [hex(value)]
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value


@functools.lru_cache(1024)
def imported_names(code: types.CodeType, package: str | None) -> tuple[str, ...]:
    """All that the code's own import statements may load. A name after `from x import` need not be a module."""
    names = []
    for block in nested_code(code):
        instructions = [op for op in dis.get_instructions(block) if op.opname != "EXTENDED_ARG"]
        for place, op in enumerate(instructions):
            if op.opname == "IMPORT_NAME":
                level, members = (each.argval for each in instructions[place - 2 : place])
                if package or not level:
                    module = resolve_name("." * level + op.argval, package)
                    names += [module, *(f"{module}.{member}" for member in members or ())]
    return tuple(names)


def modules_digest(names: tuple[str, ...]) -> bytes:
    """A digest of the whole of those of these modules that are the user's own, and of the ones that they import.

    It reads their files and imports nothing, since the driver may have a module loaded in one run and not in the next.
    """
    found: dict[str, bytes] = {}
    waiting = list(names)
    for name in waiting:  # The list grows as it is read.
        for spec in _users_specs(name):
            if spec.name not in found and spec.origin:
                code = _compiled(spec.origin, modified_at(spec.origin))
                found[spec.name] = code_digest(code)
                waiting += imported_names(code, spec.parent)
    return hashed(ascii(sorted(found.items())).encode()) if found else b""


def _users_specs(name: str) -> Iterator[ModuleSpec]:
    """The specs of a module and of the packages above it, for as far as they are the user's own."""
    folders = None
    for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
        specs = (finder.find_spec(prefix, folders) for finder in sys.meta_path)
        spec = getattr(sys.modules.get(prefix), "__spec__", None) or next(filter(None, specs), None)
        if spec is None or (spec.origin and not _is_users_file(spec.origin)):
            return
        yield spec
        if not (folders := spec.submodule_search_locations):
            return


@functools.lru_cache(256)
def _compiled(file: str, _modified_at: int) -> types.CodeType:
    with open(file, "rb") as source:
        return compile(source.read(), file, "exec", dont_inherit=True)
