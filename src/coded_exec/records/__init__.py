"""Records and the log."""

from .log import Journal, read_log
from .record import Attempt, Record

__all__ = ["Attempt", "Journal", "Record", "read_log"]
