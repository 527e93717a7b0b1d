"""Reads runs from TensorBoard's data provider, parsing each document once."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from tensorboard.data.provider import RunTagFilter

from lightning_nanguard.dashboard.documents import Document, parse
from lightning_nanguard.records import PLUGIN_NAME

_SCALARS = {f"nanguard/{name}": name for name in ("loss", "grad_norm", "loss_scale")}
_MOST_POINTS = 5000  # per tag; TensorBoard keeps 1,000 scalars unless told otherwise
_TAGS_PER_READ = 100  # keeps a reply under the fast loader's limit of 256 MiB


@dataclass(frozen=True)
class Run:
    name: str
    documents: list[Document]  # in the order they were written
    scalars: dict[str, list[Any]]

    def of(self, kind: str) -> list[Document]:
        return [document for document in self.documents if document.kind == kind]


@dataclass(frozen=True)
class _Tag:
    stamp: tuple[int, float]  # changes when a point is added
    documents: list[Document]
    whole: bool


class Reader:
    """`scope` is the `ctx` and `experiment_id` of a request, which every call to the provider needs."""

    def __init__(self, provider: Any) -> None:
        self._provider = provider
        self._tags: dict[tuple[str, str], dict[str, _Tag]] = {}
        self._lock = threading.Lock()

    def names(self, scope: dict[str, Any]) -> list[str]:
        """The runs that have anything of ours, the most recently written first."""
        return list(self._listing(scope))

    def run(self, scope: dict[str, Any], name: str) -> Run:
        listed = self._provider.list_tensors(**scope, plugin_name=PLUGIN_NAME, run_tag_filter=RunTagFilter([name]))
        series = self._provider.read_scalars(
            **scope, plugin_name="scalars", downsample=_MOST_POINTS, run_tag_filter=RunTagFilter([name], _SCALARS)
        )
        scalars = {short: series[name][tag] for tag, short in _SCALARS.items() if series.get(name, {}).get(tag)}
        return Run(name, self._documents(scope, name, listed.get(name, {}), whole=True), scalars)

    def outlines(self, scope: dict[str, Any]) -> list[Run]:
        """Enough of every run for its verdict, without holding on to every run's heat map."""
        listing = self._listing(scope)
        return [Run(name, self._documents(scope, name, tags, whole=False), {}) for name, tags in listing.items()]

    def _listing(self, scope: dict[str, Any]) -> dict[str, dict[str, Any]]:
        tensors = self._provider.list_tensors(**scope, plugin_name=PLUGIN_NAME)
        scalars = self._provider.list_scalars(
            **scope, plugin_name="scalars", run_tag_filter=RunTagFilter(tags=_SCALARS)
        )

        def written(name: str) -> float:
            tags = [*tensors.get(name, {}).values(), *scalars.get(name, {}).values()]
            return max((tag.max_wall_time or 0 for tag in tags), default=0)

        names = sorted({*tensors, *scalars}, key=written, reverse=True)
        with self._lock:
            for key in [key for key in self._tags if key[0] == scope["experiment_id"] and key[1] not in tensors]:
                del self._tags[key]
        return {name: tensors.get(name, {}) for name in names}

    def _documents(self, scope: dict[str, Any], run: str, listed: dict[str, Any], whole: bool) -> list[Document]:
        stamps = {tag: (series.max_step, series.max_wall_time) for tag, series in listed.items()}
        with self._lock:
            known = self._tags.get((scope["experiment_id"], run), {})
            tags = {tag: old for tag, old in known.items() if old.stamp == stamps.get(tag) and (old.whole or not whole)}
            stale = [tag for tag in stamps if tag not in tags]
            for start in range(0, len(stale), _TAGS_PER_READ):
                for tag, documents in self._read(scope, run, stale[start : start + _TAGS_PER_READ], whole).items():
                    tags[tag] = _Tag(stamps[tag], documents, whole)
            if tags:
                self._tags[scope["experiment_id"], run] = tags
        return sorted((item for tag in tags.values() for item in tag.documents), key=lambda item: (item.time, item.x))

    def _read(self, scope: dict[str, Any], run: str, tags: list[str], whole: bool) -> dict[str, list[Document]]:
        series = self._provider.read_tensors(
            **scope,
            plugin_name=PLUGIN_NAME,
            downsample=_MOST_POINTS if whole else 1,  # the latest point is always among those returned
            run_tag_filter=RunTagFilter([run], tags),
        )
        read = {}
        for tag, points in series.get(run, {}).items():
            documents = (parse(f"{tag}@{point.step}", point.step, point.wall_time, point.numpy) for point in points)
            read[tag] = [document for document in documents if whole or document.kind != "layers"]
        return read
