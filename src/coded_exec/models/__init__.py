"""Models of how long tasks take, shared by the theory, the planner, the simulator and the cluster.

Read the files in this order. `distributions.py` has the random part of a task's time. `service.py` says how the
time grows with the task's size. `stragglers.py` draws such times, to inject them into real or simulated workers.
"""
