"""The table of commands. Each is a module with `HELP`, `add_arguments` and `run`, which imports torch only in `run`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from lightning_nanguard.cli.complaints import complain
from lightning_nanguard.records import FormatError
from lightning_nanguard.utils.errors import brief

COMMANDS = (
    "show",
    "check",
    "samples",
    "explain",
    "replay",
)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal or a pipe may not take every character of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.run(args)
    except BrokenPipeError:
        return 0
    except (ValueError, OSError, ImportError) as error:
        complain(error if isinstance(error, FormatError) else brief(error))
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nanguard", description="Read what NaNGuard wrote, and test a fix.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        command = import_module(f"{__package__}.{name}")
        subparser = subparsers.add_parser(name, help=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
