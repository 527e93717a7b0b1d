"""Dotted paths, such as `encoder.cache.0`, which name modules, tensors and batch fields."""

from __future__ import annotations


def is_within(path: str, parent: str) -> bool:
    """Whether it is `parent`, or lies below it."""
    return f"{path}.".startswith(f"{parent}.")
