"""A cluster's real state machines on a virtual clock.

- script.py gives a dispatcher one event at a time, for tests that write each event out.
- world.py puts model workers behind an in-memory channel, and checks the invariants after every event.
- faults.py throws faults at a world in any order: `soak(seed, jobs)`.
"""
