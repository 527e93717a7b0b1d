"""The latest status of each run below a path."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from functools import partial

from lightning_nanguard.cli.complaints import complain
from lightning_nanguard.core.status import Status
from lightning_nanguard.formats import events, journal, status_file, status_json
from lightning_nanguard.records import FormatError
from lightning_nanguard.utils import files


def statuses_at(path: str) -> dict[str, Status]:
    """By the run's folder. A run with nothing to report writes none, and is known by its event files instead."""
    fs = files.filesystem(path)
    if fs.isdir(path):
        found = files.find(path)
    else:
        beside = posixpath.join(posixpath.dirname(path), status_file.NAME)
        found = [beside] if posixpath.basename(path) == journal.NAME and fs.exists(beside) else []

    readers: dict[str, Callable[[], Status | None]] = {}
    for file in found:
        folder, name = posixpath.split(file)
        if name == status_file.NAME:
            readers[folder] = partial(status_file.read, file)
    with_own_file = set(map(posixpath.dirname, readers))
    event_files: dict[str, list[str]] = {}
    for file in found:
        folder, name = posixpath.split(file)
        if "tfevents" in name and folder not in with_own_file:
            event_files.setdefault(folder, []).append(file)
    readers |= {folder: partial(_from_events, paths) for folder, paths in event_files.items()}
    return {folder: status for folder in sorted(readers) if (status := _unless_damaged(readers[folder]))}


def _from_events(paths: list[str]) -> Status | None:
    """Their names sort by time. A status of release 0.1 has no heartbeat, and says too little for a verdict."""
    for path in sorted(paths, reverse=True):
        with files.filesystem(path).open(path, "rb") as file:
            document = events.last_status(file)
        if document:
            status = status_json.parse(document, path)
            return status if status.heartbeat else None
    return None


def _unless_damaged(read: Callable[[], Status | None]) -> Status | None:
    try:
        return read()
    except (FormatError, OSError) as error:
        complain(error)
        return None
