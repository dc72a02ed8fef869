"""What happened in a run, kept in memory and in a log file.

Start with `recorder.py`, which takes each job's record (`record.py`) and each event (`events.py`). `status.py` is a
snapshot of the workers. `log.py` writes all three to the file, in the forms of `lines.py`, and `reading.py` reads them.
Everything that reports on jobs or plans from them starts from records, whether they come from a cluster, an executor or
the simulator.
"""

from .events import Event
from .reading import read_events, read_log
from .record import Attempt, Record, RecordTemplate
from .recorder import Recorder

__all__ = ["Attempt", "Event", "Record", "RecordTemplate", "Recorder", "read_events", "read_log"]
