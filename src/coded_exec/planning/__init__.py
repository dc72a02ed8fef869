"""The planner: measured task times go in, and the strategy that ends a job soonest comes out. It needs no Ray.

Start at `planner.plan`, which takes four steps:

1. Read. `timings` puts numbers, a trace or a log's records into one table, with a row for each task.
2. Fit. `estimates` finds the distribution of task times, and `differences` the workers that depart from it.
3. Choose. `comparisons` predicts each candidate's time and picks the best. `strategy` has the strategies.
4. Explain. `summary` and `plan_text` give the result as data and in words, and `checks` adds the warnings.

Two words recur. *Splitting* is the job with no redundancy, against which every gain is measured. A task's *size* is
its work in units of one worker's share under splitting, so that an (n, k) code has tasks of size n/k.

The report shares `task_runs`, which reads records, and `slow_workers`, the test for a slow worker.
"""
