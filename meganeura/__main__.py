"""`python -m meganeura`."""

from .cli import main

main()
