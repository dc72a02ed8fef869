"""Records and the log."""

from .log import Recorder, read_log
from .record import Attempt, Record

__all__ = ["Attempt", "Record", "Recorder", "read_log"]
