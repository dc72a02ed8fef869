"""What happened in each job, kept in memory and in a log file.

`record.py` defines a job's record, and `log.py` writes and reads the file. Everything that reports on jobs or plans
from them starts from records, whether they come from a cluster, an executor or the simulator.
"""

from .log import Recorder, read_log
from .record import Attempt, Record, RecordTemplate

__all__ = ["Attempt", "Record", "RecordTemplate", "Recorder", "read_log"]
