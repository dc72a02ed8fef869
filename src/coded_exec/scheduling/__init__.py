"""Decides which worker computes what and when, and keeps the workers alive and loaded.

It does so with state machines, which take events that carry the time and answer with actions. None has a clock, a
thread, I/O or arrays, so the same code runs under the master in `engine`, in the simulator and in the tests.

Start with `job.py`, which follows one job. `fixed.py` (under `policies.py`) and `adaptive.py` (with `forecast.py`) say
when its spare pieces start. `dispatcher.py` shares the workers among the jobs, with `windows.py` for their tasks,
`broadcast.py` for their arguments and `hangs.py` for functions that never return. Between hosts, `chain.py` carries
large values, with `chain_plan.py`, `chained_sum.py`, `hops.py` and `network_history.py`. `supervisor.py` starts, loads
and restarts the workers, whose records are in `members.py`. `membership.py` says which of them should hold the data,
and `placement.py` moves it there. `simulator.py` plays jobs on a virtual clock, and `timers.py` serves the Executor's
own state machines.
"""
