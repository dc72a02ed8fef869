"""Tar archives of Matrix Market files, as the SuiteSparse collection has them. Nothing is unpacked to disk."""

import tarfile
from pathlib import Path, PurePosixPath

from ..dataframes import listed
from ..inputs import Matrix
from . import market
from .text import as_text, opened, over_limit

MAX_MEMBERS = 10_000  # The most files in an archive.


def is_tar(start: bytes) -> bool:
    return start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]


def read_archive(path: Path, vector: bool) -> Matrix:
    with opened(path) as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                members = _matrices(path, archive)
                # Read past the archive's padding, so that the compression's checksum is checked.
                file.read(1 << 20)
                member = _choose(path, members, vector)
                data = archive.extractfile(member).read()  # type: ignore[union-attr]
        except tarfile.TarError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    name = f"{member.name} in {path}"
    return market.parse_market(as_text(data, name), name)


def _matrices(path: Path, archive: tarfile.TarFile) -> list[tarfile.TarInfo]:
    members = []
    for count, member in enumerate(archive):
        # Skipping a member means decompressing it, so refuse a huge one before that.
        if member.offset_data + member.size > market.MAX_BYTES:
            raise over_limit(path, market.MAX_BYTES)
        if count == MAX_MEMBERS:
            raise ValueError(f"{path} is over the limit of {MAX_MEMBERS:,} files for an archive")
        name = PurePosixPath(member.name).name.lower()
        if member.isfile() and name.endswith(".mtx") and not name.startswith("._"):  # macOS adds ._ files.
            members.append(member)
    return members


def _choose(path: Path, members: list[tarfile.TarInfo], vector: bool) -> tarfile.TarInfo:
    """The member to read: SuiteSparse's name/name.mtx, or name/name_b.mtx for a vector, or else the only one."""
    if not members:
        raise ValueError(f"{path} holds no .mtx file. From SuiteSparse, take the Matrix Market download.")
    places = {member: PurePosixPath(member.name.lower()) for member in members}
    usual = [member for member, place in places.items() if place.stem == place.parent.name + "_b" * vector]
    if len(chosen := usual or members) > 1:
        names = listed(member.name for member in chosen)
        raise ValueError(f"{path} holds several matrices: {names}. Unpack the one that you want.")
    return chosen[0]
