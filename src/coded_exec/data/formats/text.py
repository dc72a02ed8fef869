"""Reads the bytes and the text of a user's file, whether it is plain or compressed."""

import bz2
import contextlib
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

# How to open each kind of compressed file, keyed by a pattern for its first bytes.
_COMPRESSIONS: dict[bytes, Callable] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


def decompressor(path: Path) -> Callable | None:
    """The function that opens this file, or None if it is not compressed."""
    with path.open("rb") as file:
        start = file.read(10)
    return next((opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, start)), None)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's decompressed bytes. An error while they are read is reported as damage."""
    with (decompressor(path) or open)(path, "rb") as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None


def read_head(path: Path, limit: int) -> bytes:
    """The first `limit` bytes of the file, after decompression."""
    with opened(path) as file:
        return file.read(limit)


def is_binary(start: bytes) -> bool:
    """Whether a file begins with control characters that no text has. UTF-16 has them too, but is known by its BOM."""
    return not start.startswith((b"\xff\xfe", b"\xfe\xff")) and bool(re.search(rb"[\0-\x08\x0e-\x19]", start))


def over_limit(name: object, limit: int) -> ValueError:
    return ValueError(f"{name} is over the limit of {limit // 10**6:,} MB for this kind of text file")


def read_text(path: Path, limit: int) -> str:
    """The text of a file that has at most `limit` bytes, both before and after decompression."""
    if is_binary(read_head(path, 1024)):
        raise ValueError(
            f"{path} is a binary file, in a format that is not read. Save it as CSV in UTF-8 or, if it is a "
            "matrix, as .npy, .npz, Parquet or .mat."
        )
    if path.stat().st_size > limit or len(data := read_head(path, limit + 1)) > limit:
        raise over_limit(path, limit)
    return as_text(data, path)


def as_text(data: bytes, name: object) -> str:
    """The whole text, with every line ended by one newline."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{name} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n") + "\n"
