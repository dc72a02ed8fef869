"""The kinds of line in a log besides jobs' records, which format version 2 added. docs/log.md states the format."""

import hashlib

import msgspec

from .events import Event
from .record import Record
from .status import Status

LATEST_VERSION = 2
# A trace or a generator can be megabytes, so a writer writes such a value once, and after that only its digest.
BULKY_FIELDS = ("stragglers", "generator")
_BULKY_BYTES = 2000


class EventLine(msgspec.Struct, tag="event", tag_field="line"):
    event: Event


class StatusLine(msgspec.Struct, tag="status", tag_field="line"):
    run: str
    time: float
    closed: bool  # whether this is the run's last
    status: Status


class UnfinishedLine(msgspec.Struct, tag="unfinished", tag_field="line"):
    """The newest attempts of a call that is still running. With no `record`, its whole record has just been written."""

    run: str
    number: int  # the same in all the lines of that record
    record: Record | None


Line = EventLine | StatusLine | UnfinishedLine


def digest_if_bulky(text: bytes) -> str | None:
    return hashlib.sha256(text).hexdigest()[:16] if len(text) > _BULKY_BYTES else None
