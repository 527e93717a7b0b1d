"""Users' text, made harmless; and counts in words."""

from __future__ import annotations


def printable(text: object) -> str:
    """One line, with control characters spelt out so that a user's names cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
