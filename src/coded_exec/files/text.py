"""The text of a user's file, plain or compressed with gzip."""

import gzip
import zlib
from pathlib import Path


def open_bytes(path: Path, limit: int) -> bytes:
    """The first `limit` bytes of the file, after decompression."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            return file.read(limit)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or is not a gzip file: {error}") from None


def read_text(path: Path, limit: int) -> str:
    """The whole text, with every line ended by one newline."""
    if path.stat().st_size > limit or len(data := open_bytes(path, limit + 1)) > limit:
        raise ValueError(f"{path} is over the limit of {limit // 10**6:,} MB for this kind of text file")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n") + "\n"
