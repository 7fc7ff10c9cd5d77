"""List the devices, the C compiler and the extras that were found, or check that the devices compute correctly."""

from __future__ import annotations

import argparse

from . import listing, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        nargs="*",
        metavar="DEVICE",
        help="test these devices, or all, against the float64 reference, and print the results for a bug report",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.check is None:
        listing.show()
    else:
        report.show(arguments.check)
