"""`python -m coded_exec`."""

from .cli import main

main()
