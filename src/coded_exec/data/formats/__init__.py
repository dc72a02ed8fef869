"""Readers of users' files: matrices and vectors (start with `matrices.py`), and traces of task times (`traces.py`).

A reader never guesses. A file that is damaged, ambiguous or too large raises a ValueError that says where the
trouble is and what to do. The other files here each read one format, or are shared by those that do.
"""
