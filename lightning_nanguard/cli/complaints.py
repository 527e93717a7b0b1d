"""What a command says on stderr."""

from __future__ import annotations

import sys

from lightning_nanguard.utils.text import plural, printable


def complain(message: object) -> None:
    print(printable(f"nanguard: {message}"), file=sys.stderr)


def complain_of_damage(lines: int, path: str) -> None:
    if lines:
        complain(f"passed over {plural(lines, 'damaged line')} in {path}")
