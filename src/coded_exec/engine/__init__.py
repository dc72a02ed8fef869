"""Runs jobs on data that stays on a cluster's workers. Products and sums are both built on it.

    a caller's thread          the master's thread                    each worker

    ResidentData ── job ──→ Master ── tasks, by the channel ──→ TaskServer ──→ Kernel
         ↑                   │  ↕  ↑                                │
         └── pieces, to ─────┘  │  └─────────── pieces ─────────────┘
             be decoded         Dispatcher and Supervisor (in scheduling/)

Start with `resident.py`, where a job is submitted and its result delivered, and then read `master.py`.
`launcher.py` starts the workers and loads their data through Ray. The worker's half is `worker.py`, the Ray actor,
and `serving.py`, its loop. What a worker computes is left to a `Kernel`, which products and sums each provide.
"""
