"""The formulas for a job's time, in forms that are stable in float64.

They come from two papers. Peng, Soljanin and Whiting give the best k, and Hirai, Masuyama, Kasahara and Takahashi
the queue with backup tasks. Start at `jobs.job_time`. It takes the distribution of one task's time from `tasks`, and
from `rules` the chance that a job has not ended given the chance that a task has not. `JobTime` integrates that over
time. `optima`, `backups` and `prediction` are built on it.
"""
