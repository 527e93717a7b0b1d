"""`nanguard samples`: the bad samples of a run."""

from __future__ import annotations

import argparse
import json
import posixpath

from lightning_nanguard.cli.complaints import complain_of_damage
from lightning_nanguard.cli.paths import existing
from lightning_nanguard.formats import samples_csv, samples_file
from lightning_nanguard.utils import files

HELP = "list the bad samples of a run, as CSV"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=f"a log folder, or its {samples_file.NAME}")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with the ids exactly as they are")


def run(args: argparse.Namespace) -> int:
    path = existing(args.path)
    paths = [path]
    if files.filesystem(path).isdir(path):
        paths = [file for file in files.find(path) if posixpath.basename(file) == samples_file.NAME]
    rows = [row for file in paths for row in _rows(file, with_run=len(paths) > 1)]
    if args.json:
        print(json.dumps(rows, indent=2))
        return 0
    print(samples_csv.encode(rows), end="")
    return 0


def _rows(path: str, with_run: bool) -> list[dict[str, object]]:
    samples, damaged = samples_file.read(path)
    complain_of_damage(damaged, path)
    run = {"run": posixpath.dirname(path)} if with_run else {}
    return [sample.to_dict() | run for sample in samples.records()]
