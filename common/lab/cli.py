"""The `bytes-in-flight` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from common.lab import workbook


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bytes-in-flight")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "write the labs into a folder, never over a file that is already there"
    command = commands.add_parser("workbook", help=summary, description=summary)
    command.add_argument("folder", type=Path, metavar="DIR")
    command.add_argument("--solutions", action="store_true", help="fill in the blanks")
    args = parser.parse_args(argv)

    try:
        is_new = workbook.write(args.folder, args.solutions)
    except OSError as error:
        sys.exit(f"Cannot write the workbook into {args.folder}: {error}")
    for name, new in is_new.items():
        print("wrote" if new else "kept ", args.folder / name)
    if not all(is_new.values()):
        print("For a fresh copy of a notebook, rename yours and run this again.")
