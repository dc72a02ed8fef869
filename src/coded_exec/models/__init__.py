"""Distributions of task times, their scaling with task size, and injected stragglers."""
