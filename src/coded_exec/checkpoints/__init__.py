"""Keeps finished calls' results in a file, so that running a program again skips them.

Start with `checkpoint.py`, which gives each call a key and looks it up. `digests.py` turns functions and arguments
into digests that are the same in another process, with `code_digests.py` for bytecode. `database.py` is the file.
Only the driver uses any of this. docs/long-runs.md states the rules and the format.

One rule settles every doubt here: a digest that fails to match costs only time, and one that matches wrongly is a
wrong result.
"""
