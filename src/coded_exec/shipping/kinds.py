"""The table of the kinds of value that a sum deals in. Each entry says how one kind is packed, lent and added.

- *Packing* makes a description that MessagePack can carry, and sets arrays aside to travel as raw bytes. Whatever has
  no description is pickled. values.py puts the bytes together.
- *Lending* gives a function a part or an argument in such a way that nothing it does reaches the next call. Several
  workers hold each part, and their copies would otherwise drift apart.
- *Adding* makes a running total. Workers and the driver add with this same code, and a total keeps its exact type on
  the way, so the bits of a sum do not depend on where an addition is made.

Only an exact type is described. A subclass is pickled, so that it arrives as what it was.
"""

import copy
import dataclasses
import functools
import importlib
import io
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from ..buffers import Array
from .pickling import Pickler
from .tensors import RawTensor

# Gives a value for one call. None stands for a value that needs no copy, since nothing in it can change.
Lender = Callable[[], object] | None
# Takes an entry's place in a total, such as "[0].loss", and the entry. It gives what is to stand there instead.
Replacer = Callable[[str, Any], object]
NOTHING = object()  # the total of no values
# Two numbers of one of these types add with no widening and no check, so they skip the table.
_ADD_AS_THEY_ARE = frozenset({int, float, complex, np.float32, np.float64, np.complex128})


class Writer(Protocol):
    """What a kind may do with the contents of a value that it describes."""

    arrays: list[Array]

    def pickled(self, value: object) -> object:
        """Sets a value aside for pickling, and returns the description that refers to it."""


class Reader(Protocol):
    def array(self, dtype: str, shape: list[int]) -> Array:
        """The next of the arrays that were set aside."""

    def build(self, description: object) -> object: ...


class Kind:
    """The base is the kind of any object that the table does not know: it is pickled, lent as it is, and not added."""

    def describe(self, value: Any, writer: Writer) -> object:
        """A plain value that stands for itself, or a list that starts with a key of `BUILDERS`."""
        return writer.pickled(value)

    def lender(self, value: Any, opaque: bool) -> Lender:
        """Makes the value's arrays read-only. With `opaque`, an object of an unknown kind is left alone.

        Anything with a shape may have been cut by `scatter`, and so is protected. `opaque` is for what `load`
        returns, which may be a model or live on a device.
        """
        return None if opaque or not hasattr(value, "shape") else _structure_lender(value)

    def tensors(self, value: Any) -> Iterator[Any]:
        """The tensors in the value. They cannot be made read-only, so the caller watches them for writes."""
        yield from ()

    def start(self, value: Any, copy: bool) -> Any:
        """The value as a running total: writable, and in wide enough dtypes. With `copy`, it shares no memory."""
        raise TypeError(
            f"sum cannot add a {type(value).__name__}. Use reduce, with a function that combines two"
        )

    def add(self, total: Any, value: Any) -> Any:
        """`total` came from this kind's `start` or `add`, and may be changed in place. `value` is only read."""
        raise NotImplementedError

    def replaced(self, total: Any, replace: Replacer, place: str) -> Any:
        """A copy of a running total's containers, with `replace(place, entry)` for each entry that is not one."""
        return replace(place, total)


class Constant(Kind):
    """Text, bytes, None and other values that cannot change."""

    def describe(self, value: Any, writer: Writer) -> object:
        return value if type(value) in (str, bytes, type(None)) else writer.pickled(value)

    def lender(self, value: Any, opaque: bool) -> Lender:
        return None


class Absent(Constant):
    """None, which adds only to None."""

    def start(self, value: None, copy: bool) -> None:
        return None

    def add(self, total: None, value: Any) -> None:
        if value is not None:
            raise _mismatch(total, value)


class Number(Constant):
    """Python's numbers and NumPy's scalars."""

    def describe(self, value: Any, writer: Writer) -> object:
        cls = type(value)
        if cls is float or cls is bool:
            return value
        if cls is np.float64:
            return ["float64", float(value)]
        if cls is int:
            return value if -(2**63) <= value < 2**63 else ["int", hex(value)]
        if cls is complex:
            return ["complex", value.real, value.imag]
        if isinstance(value, np.generic) and cls is value.dtype.type:
            writer.arrays.append(np.asarray(value))
            return ["scalar", value.dtype.str]
        return writer.pickled(value)

    def start(self, value: Any, copy: bool) -> Any:
        if isinstance(value, np.generic):
            return _wide(value.dtype).type(value)
        return (
            int(value)
            if isinstance(value, int)
            else float(value)
            if isinstance(value, float)
            else complex(value)
        )

    def add(self, total: Any, value: Any) -> Any:
        if isinstance(kind := kind_of(type(value)), Tensor) and type(total) in (int, float):
            return kind.add(kind.start(value, True), total)
        if not isinstance(kind, Number):
            raise _mismatch(total, value)
        value = kind.start(value, False)
        if not (isinstance(total, np.ndarray | np.generic) or isinstance(value, np.ndarray | np.generic)):
            return total + value
        if np.shape(total) != np.shape(value):
            raise ValueError(f"it has shape {np.shape(value)}, not {np.shape(total)}")
        if all(type(each) is int or np.asarray(each).dtype.kind in "iu" for each in (total, value)):
            return _add_integers(total, value)
        return total + value


class Dense(Number):
    """NumPy's arrays."""

    def describe(self, value: Any, writer: Writer) -> object:
        dtype = value.dtype
        # Any other dtype holds pointers, or more than its name says.
        if type(value) is np.ndarray and dtype.kind in "biufcSUmM" and dtype.itemsize and not dtype.metadata:
            writer.arrays.append(value)
            return ["array", dtype.str, value.shape]
        return writer.pickled(value)

    def lender(self, value: Any, opaque: bool) -> Lender:
        if type(value) not in (np.ndarray, np.memmap):  # A subclass may hold more, such as a mask.
            return _structure_lender(value)
        if value.dtype != object:
            value.flags.writeable = False
            return value.view  # The call's own view, since an array's shape and flags can be assigned.
        # Much compiled code refuses an array of objects that is read-only, so each call gets a copy of the pointers.
        entries = _lenders(enumerate(value.flat), opaque=True)

        def lend() -> Array:
            lent = value.copy()
            _lend_into(lent.reshape(-1), entries)
            return lent

        return lend

    def start(self, value: Any, copy: bool) -> Any:
        if type(value) not in (np.ndarray, np.memmap):
            # It may add by rules of its own, as a masked array does.
            return Kind.start(self, value, copy)
        if value.dtype.kind not in "biufc":
            raise TypeError(f"an array of dtype {value.dtype} cannot be added")
        return np.array(value, _wide(value.dtype), copy=copy or not value.flags.writeable or None, order="C")

    def add(self, total: Any, value: Any) -> Any:
        alike = type(value) is np.ndarray and total.shape == value.shape and total.dtype == value.dtype
        if alike and total.dtype.kind in "fc":
            total += value
            return total
        return super().add(total, value)


class Tensor(Kind):
    """PyTorch's tensors. A total is on the CPU, and has no history."""

    def describe(self, value: Any, writer: Writer) -> object:
        torch = importlib.import_module("torch")
        dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
        if type(value) is not torch.Tensor or not dense or not value.is_cpu or vars(value):
            return writer.pickled(value)
        content, dtype, shape = RawTensor.of(value)
        writer.arrays.append(content)
        return ["tensor", content.size, dtype, shape, value.requires_grad]

    def lender(self, value: Any, opaque: bool) -> Lender:
        if type(value) is not importlib.import_module("torch").Tensor:
            return None
        # The call's own view, so that it gets a `.grad` of its own. It shares the count of writes.
        return lambda: value.detach().requires_grad_(value.requires_grad)

    def tensors(self, value: Any) -> Iterator[Any]:
        if not value.is_inference():  # which keeps no count of writes, and refuses them
            yield value

    def start(self, value: Any, copy: bool) -> Any:
        torch, dtype = importlib.import_module("torch"), value.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.int64
        elif dtype.itemsize < (8 if dtype.is_complex else 4):
            dtype = torch.complex64 if dtype.is_complex else torch.float32
        return value.detach().to("cpu", dtype, copy=copy)

    def add(self, total: Any, value: Any) -> Any:
        torch = importlib.import_module("torch")
        if type(value) in (int, float):  # as an empty part may give
            value = torch.tensor(value)
        if not isinstance(value, torch.Tensor):
            raise _mismatch(total, value)
        if (value := self.start(value, False)).shape != total.shape:
            raise ValueError(f"it has shape {tuple(value.shape)}, not {tuple(total.shape)}")
        if (
            total.dtype != value.dtype
            or total.layout is not torch.strided
            or value.layout is not torch.strided
        ):
            return value + total if total.is_sparse and not value.is_sparse else total + value
        if total.dtype is torch.int64:
            return torch.from_numpy(np.asarray(_add_integers(total.numpy(), value.numpy())))
        return total.add_(value)


class TensorRows(Kind):
    """PyTorch's `TensorDataset`."""

    def tensors(self, value: Any) -> Iterator[Any]:
        return tensors(value.tensors)


class Sparse(Kind):
    """SciPy's sparse arrays and matrices."""

    def lender(self, value: Any, opaque: bool) -> Lender:
        return _structure_lender(value)

    def start(self, value: Any, copy: bool) -> Any:
        """The total is in CSR format, unless it is in CSC, as with SciPy's own `+`."""
        wide = value.copy()
        if value.format == "coo":  # Its `astype` would add up repeated entries before it widened them.
            wide.data = wide.data.astype(_wide(value.dtype))
        return wide.asformat("csc" if value.format == "csc" else "csr").astype(_wide(value.dtype), copy=False)

    def add(self, total: Any, value: Any) -> Any:
        if kind_of(type(value)) is not self:
            raise _mismatch(total, value)
        if (value := self.start(value, False)).shape != total.shape:
            raise ValueError(f"it has shape {value.shape}, not {total.shape}")
        result = total + value
        if result.dtype.kind in "iu" and (abs((total.astype(float) + value - result).data) > 2**62).any():
            raise OverflowError(f"the sum overflows {result.dtype}. Return floats")
        return result


class Labelled(Kind):
    """pandas's frames and Series."""

    def lender(self, value: Any, opaque: bool) -> Lender:
        rebuild: Callable[[], Any] = _structure_lender(value) or (lambda: value)
        last = [value]

        def lend() -> object:
            # While the frame that it came from lives, pandas 3 lets a shallow copy be written to, by copying first.
            last[0] = frame = rebuild()
            return frame.copy(deep=False)

        return lend

    def start(self, value: Any, copy: bool) -> Any:
        return self.add(value, value.iloc[:0])

    def add(self, total: Any, value: Any) -> Any:
        from .labels import add_labelled  # here, since it imports pandas

        if kind_of(type(value)) is not self:
            raise _mismatch(total, value)
        return add_labelled(total, value, lambda ours, theirs: add(start(ours, False), theirs))


class Positional(Kind):
    """Tuples and lists. A total of named tuples keeps their class, and any other subclass adds as its base."""

    def describe(self, value: Any, writer: Writer) -> object:
        if type(value) not in (tuple, list):
            return writer.pickled(value)
        return [type(value).__name__, *[kind_of(type(entry)).describe(entry, writer) for entry in value]]

    def lender(self, value: Any, opaque: bool) -> Lender:
        entries = _lenders(enumerate(value), opaque)
        if isinstance(value, list):
            return lambda: _lend_into(copy.copy(value), entries)

        def lend() -> object:
            lent = tuple.__new__(type(value), _lend_into(list(value), entries))
            getattr(lent, "__dict__", {}).update(getattr(value, "__dict__", {}))
            return lent

        return lend if entries else None

    def tensors(self, value: Any) -> Iterator[Any]:
        for entry in value:
            yield from tensors(entry)

    def start(self, value: Any, copy: bool) -> Any:
        return self._like(value, [start(entry, copy) for entry in value])

    def add(self, total: Any, value: Any) -> Any:
        if not isinstance(value, tuple if isinstance(total, tuple) else list):
            raise _mismatch(total, value)
        if len(total) != len(value):
            raise ValueError(f"it has {len(value)} entries, not {len(total)}")
        if (fields := getattr(total, "_fields", None)) and (
            its := getattr(value, "_fields", fields)
        ) != fields:
            raise ValueError(f"it has the fields {its}, not {fields}")
        return self._like(total, [add(*pair) for pair in zip(total, value, strict=True)])

    def replaced(self, total: Any, replace: Replacer, place: str) -> Any:
        return self._like(total, [replaced(entry, replace, f"{place}[{i}]") for i, entry in enumerate(total)])

    @staticmethod
    def _like(model: Any, entries: list[object]) -> object:
        if isinstance(model, list):
            return entries
        return model._make(entries) if hasattr(model, "_make") else tuple(entries)


class Keyed(Kind):
    """Dicts. A subclass adds as a plain dict."""

    def describe(self, value: Any, writer: Writer) -> object:
        if type(value) not in (dict, Counter):
            return writer.pickled(value)
        return [
            type(value).__name__,
            *(kind_of(type(each)).describe(each, writer) for pair in value.items() for each in pair),
        ]

    def lender(self, value: Any, opaque: bool) -> Lender:
        entries = _lenders(value.items(), opaque)
        return lambda: _lend_into(copy.copy(value), entries)

    def tensors(self, value: Any) -> Iterator[Any]:
        return tensors(list(value.values()))

    def start(self, value: Any, copy: bool) -> Any:
        return {key: start(entry, copy) for key, entry in value.items()}

    def add(self, total: Any, value: Any) -> Any:
        if not isinstance(value, dict):
            raise _mismatch(total, value)
        if odd := total.keys() ^ value.keys():
            raise ValueError(f"only one of them has the key {next(iter(odd))!r}")
        return {key: add(entry, value[key]) for key, entry in total.items()}

    def replaced(self, total: Any, replace: Replacer, place: str) -> Any:
        entries = copy.copy(total)
        for key, entry in total.items():
            if type(key) in (str, int):  # Only these keys are sure to be equal exactly when they print alike.
                entries[key] = replaced(entry, replace, f"{place}[{key!r}]")
        return entries


class Counts(Keyed):
    """Counters, which add by key. Unlike their own `+`, this keeps counts that are zero or negative."""

    def start(self, value: Any, copy: bool) -> Any:
        return Counter(super().start(value, copy))

    def add(self, total: Any, value: Any) -> Any:
        if not isinstance(value, dict):
            raise _mismatch(total, value)
        for key, entry in value.items():
            if type(ours := total.get(key, NOTHING)) is type(entry) is int:
                total[key] = ours + entry
            else:
                total[key] = start(entry, True) if ours is NOTHING else add(ours, entry)
        return total


class Fields(Kind):
    """Dataclasses, which add by field."""

    def start(self, value: Any, copy: bool) -> Any:
        return self._like(value, lambda name: start(getattr(value, name), copy))

    def add(self, total: Any, value: Any) -> Any:
        if type(value) is not type(total):
            raise _mismatch(total, value)
        return self._like(total, lambda name: add(getattr(total, name), getattr(value, name)))

    def replaced(self, total: Any, replace: Replacer, place: str) -> Any:
        return self._like(total, lambda name: replaced(getattr(total, name), replace, f"{place}.{name}"))

    @staticmethod
    def _like(model: Any, value_of: Callable[[str], object]) -> object:
        made = object.__new__(type(model))  # Its `__post_init__` must not run again.
        for field in dataclasses.fields(model):
            object.__setattr__(made, field.name, value_of(field.name))
        return made


class Flat(Kind):
    """Containers whose entries cannot change, so that a shallow copy protects them."""

    def lender(self, value: Any, opaque: bool) -> Lender:
        return functools.partial(copy.copy, value)


# A class is named by its package and its own name, so that no package is imported for the table's sake.
KINDS: dict[str, Kind] = {
    **dict.fromkeys(["builtins.str", "builtins.bytes", "numpy.generic"], Constant()),
    **dict.fromkeys(
        ["builtins.int", "builtins.float", "builtins.complex", "numpy.number", "numpy.bool"], Number()
    ),
    "pyarrow._PandasConvertible": Constant(),  # tables and arrays
    "builtins.NoneType": Absent(),
    "numpy.ndarray": Dense(),
    "torch.Tensor": Tensor(),
    "torch.TensorDataset": TensorRows(),
    "collections.Counter": Counts(),
    "scipy._spbase": Sparse(),
    "pandas.NDFrame": Labelled(),
    **dict.fromkeys(["builtins.tuple", "builtins.list"], Positional()),
    "builtins.dict": Keyed(),
    **dict.fromkeys(["builtins.set", "builtins.bytearray"], Flat()),
}
_DATACLASS, _OTHER = Fields(), Kind()

# For each first entry of a description, the function that rebuilds the value from the other entries.
BUILDERS: dict[str, Callable[[Reader, list[Any]], object]] = {
    "int": lambda reader, rest: int(rest[0], 16),
    "float64": lambda reader, rest: np.float64(rest[0]),
    "complex": lambda reader, rest: complex(*rest),
    "scalar": lambda reader, rest: reader.array(rest[0], [])[()],
    "array": lambda reader, rest: reader.array(*rest),
    "tensor": lambda reader, rest: (
        RawTensor(reader.array("u1", rest[:1]), *rest[1:3]).tensor().requires_grad_(rest[3])
    ),
    "Counter": lambda reader, rest: Counter(BUILDERS["dict"](reader, rest)),  # type: ignore[call-overload]
    "tuple": lambda reader, rest: tuple(map(reader.build, rest)),
    "list": lambda reader, rest: list(map(reader.build, rest)),
    "dict": lambda reader, rest: dict(
        zip(*[map(reader.build, rest)] * 2, strict=True)
    ),  # keys and values in turn
}


def _nearest_kind(cls: type) -> Kind:
    """The kind of the nearest base class that the table has."""
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next(
        (KINDS[name] for name in names if name in KINDS),
        _DATACLASS if dataclasses.is_dataclass(cls) else _OTHER,
    )


kind_of: Callable[[type], Kind] = functools.lru_cache(1024)(_nearest_kind)


def lender(value: object, opaque: bool = False) -> Lender:
    return kind_of(type(value)).lender(value, opaque)


def tensors(value: object) -> Iterator[Any]:
    return kind_of(type(value)).tensors(value)


def start(value: object, copy: bool) -> Any:
    return kind_of(type(value)).start(value, copy)


def add(total: object, value: object) -> Any:
    return kind_of(type(total)).add(total, value)


def replaced(total: object, replace: Replacer, place: str = "") -> Any:
    return kind_of(type(total)).replaced(total, replace, place)


def accumulate(total: object, value: object, part: int, copy: bool) -> Any:
    """Adds `value` to a total that is `NOTHING` at first. An error names `part`, the value's first part."""
    if (cls := type(value)) in _ADD_AS_THEY_ARE and (type(total) is cls or total is NOTHING):
        return value if total is NOTHING else total + value  # type: ignore[operator]
    try:
        return start(value, copy) if total is NOTHING else add(total, value)
    except (TypeError, ValueError, OverflowError) as error:
        before = "" if total is NOTHING else " to that of the parts before it"
        raise type(error)(f"the result of part {part} cannot be added{before}: {error}.") from None


def _lenders(entries: Iterable[tuple[Any, object]], opaque: bool) -> list[tuple[Any, Callable[[], object]]]:
    """The lender of each of a container's entries that needs one, with its index or key."""
    return [(key, lend) for key, entry in entries if (lend := lender(entry, opaque))]


def _lend_into(container: Any, entries: list[tuple[Any, Callable[[], object]]]) -> Any:
    for key, lend in entries:
        container[key] = lend()
    return container


def _structure_lender(value: object) -> Lender:
    """Lends an object that is built on arrays, such as a frame, without knowing how.

    The object is pickled once without its arrays. Each call gets a new object from that pickle, with the arrays lent.
    """
    lenders: list[Callable[[], object]] = []

    class Structure(Pickler[None]):
        def persistent_id(self, inner: object) -> int | None:
            # Classes, and Arrow's arrays, are shared as they are, since they would be slow to pickle.
            shared = isinstance(inner, type) or type(inner).__module__ == "pyarrow.lib"
            if type(inner) is not np.ndarray and not shared:
                return None
            lenders.append((None if shared else lender(inner)) or (lambda: inner))
            return len(lenders) - 1

    try:
        structure = Structure(references=False).dumps(value)
    except Exception:  # What `load` returns need not be picklable.
        return None
    return lambda: _StructureLoader(structure, lenders).load()


class _StructureLoader(pickle.Unpickler):
    def __init__(self, structure: bytes, lenders: list[Callable[[], object]]) -> None:
        super().__init__(io.BytesIO(structure))
        self._lenders = lenders

    def persistent_load(self, index: int) -> object:
        return self._lenders[index]()


def _mismatch(total: object, value: object) -> TypeError:
    return TypeError(f"it is a {type(value).__name__}, not a {type(total).__name__}")


@functools.lru_cache(64)
def _wide(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """The dtype in which values of this one are added up."""
    if dtype.kind in "biu" and dtype.itemsize < 8:
        return np.dtype(np.int64)
    return np.dtype(np.float32) if dtype == np.float16 else dtype.newbyteorder("=")


def _add_integers(first: Any, second: Any) -> Array:
    """Adds in 64 bits, and raises where NumPy would silently wrap around."""
    unsigned = all(getattr(each, "dtype", None) == np.uint64 for each in (first, second))
    remedy = "Return floats, or Python's integers"
    if not unsigned and any(np.any(each >= 2**63) or np.any(each < -(2**63)) for each in (first, second)):
        raise OverflowError(f"one of them does not fit int64. {remedy}")
    a, b = (np.asarray(each, np.uint64 if unsigned else np.int64) for each in (first, second))
    total = np.add(a, b)
    # A signed sum has overflowed if its sign differs from that of both terms.
    if np.any(total < a if unsigned else (a ^ total) & (b ^ total) < 0):
        raise OverflowError(f"the sum overflows {total.dtype}. {remedy}")
    return total
