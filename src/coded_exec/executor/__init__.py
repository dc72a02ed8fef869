"""Runs any function in processes of its own, and starts a backup for a call that runs late.

`Executor`, `Cluster.map` and the joblib back end are three front ends to the same machinery:

    callers' threads            the loop's thread                         Ray actors

    Client ── items, pickled ──→ FunctionLoop ── a batch in each call ──→ FunctionRunner
       ↑                          │   ↑   ↕                                    │
       └─── workload.deliver ─────┘   │  BatchScheduler and ProcessPool        │
                                      └────── replies, from Ray's thread ──────┘

An *item* is one call of a function. A *workload* is the items of one function under the same options: one `map`, or
a run of `submit`s. Items travel in *batches*, and an *attempt* is one batch on one process.

Start with `executor.py` and `client.py`, and then read `loop.py`. All the decisions are in two state machines that
have no clock, thread or I/O: `scheduler.py` decides about batches and backups, and `pool.py` about processes.
`runner.py` is the worker's half.

These processes hold no data, vary in number and are killed when they lose a race. A cluster's workers are the
opposite on each count, which is why the two do not share state machines.
"""
