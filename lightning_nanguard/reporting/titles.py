"""The titles under which reports go to a logger."""

from __future__ import annotations

from collections import Counter


class Titles:
    """A report would replace an earlier one of the same title, so a title that recurs gets a number."""

    def __init__(self) -> None:
        self.given = 0
        self._uses: Counter[str] = Counter()

    def unique(self, title: str) -> str:
        self.given += 1
        self._uses[title] += 1
        return title if self._uses[title] == 1 else f"{title}-{self._uses[title]}"
