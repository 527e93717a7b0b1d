"""Which module, and which line of the user's code, an op belongs to."""

from __future__ import annotations

import bisect
import os
import sys
import sysconfig
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout

Line = tuple[str, int]

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_PLUMBING = ("_dynamo", "_compile.py", "_ops.py", "_tensor.py", "module.py", "_contextlib.py", "_jit_internal.py")


@dataclass(frozen=True)
class Site:
    module: str | None = None
    user: Line | None = None
    library: Line | None = None  # inside the call on the user's line


class Sites:
    """Reads the Python stack. A backward op gets the site of the forward op that made its autograd node."""

    def __init__(self, layout: Layout) -> None:
        self._names = layout.module_names
        package = sys.modules.get(type(layout.module).__module__.partition(".")[0])
        folders = getattr(package, "__path__", None) or [getattr(package, "__file__", None) or "\0"]
        # A project that is installed is still the user's code.
        self._project = () if getattr(package, "__name__", "").endswith("lightning") else tuple(folders)
        self._kinds: dict[str, str] = {}
        self._numbers: list[int] = []
        self._sites: list[Site] = []
        self._in_place: list[tuple[int, Site]] = []

    def here(self, writes: bool) -> tuple[Site, Any]:
        """The site of the op being dispatched, and the autograd node that runs it if it is part of backward."""
        node = compat.running_node()
        site, own_backward = self._from_stack(sys._getframe(1))
        if node is not None and (site.module is None or own_backward):  # with a module, a checkpoint is recomputing
            origin = self._of_node(node)
            site = Site(origin.module, origin.user or site.user, site.user if own_backward else origin.library)
        else:
            node = None
        number = compat.sequence_number()
        if not self._numbers or number > self._numbers[-1]:
            self._numbers.append(number)
            self._sites.append(site)
        if writes and node is None:
            self._in_place.append((number, site))
        return site, node

    def is_users(self, file: str) -> bool:
        return self._kind(file) == "user"

    def _of_node(self, node: Any) -> Site:
        number = compat.sequence_number(node)
        if node.name().endswith("CopySlices"):  # made only after its in-place op has run
            return next((site for seen, site in reversed(self._in_place) if seen < number), Site())
        index = bisect.bisect_right(self._numbers, number) - 1
        return self._sites[index] if index >= 0 and "AccumulateGrad" not in node.name() else Site()

    def _from_stack(self, frame: FrameType | None) -> tuple[Site, bool]:
        module = user = None
        libraries: dict[str, Line] = {}
        own_backward = False
        while frame is not None and not (module is not None and user):
            code = frame.f_code
            kind = self._kind(code.co_filename)
            if code.co_name == "_engine_run_backward" or (kind == "ours" and code.co_name == "go"):
                break
            if kind == "function" and code.co_name == "apply":  # of a custom autograd Function
                if "cls" in code.co_varnames:
                    user = None  # the line that calls it counts, not one inside its forward
                else:
                    own_backward = module is None and user is not None
                    break
            elif kind == "user":
                user = user or (code.co_filename, frame.f_lineno)
            elif kind in ("torch", "library") and user is None:
                libraries.setdefault(kind, (code.co_filename, frame.f_lineno))
            if module is None and code.co_argcount and code.co_varnames[0] == "self":
                module = self._names.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return Site(module, user, libraries.get("library") or libraries.get("torch")), own_backward

    def _kind(self, file: str) -> str:
        if file not in self._kinds:
            if file.startswith(_OURS):
                kind = "ours"
            elif file.startswith(_TORCH):
                plumbing = any(part in file for part in _PLUMBING)
                kind = "function" if file.endswith("function.py") else "plumbing" if plumbing else "torch"
            elif file.startswith(self._project):
                kind = "user"
            elif file.startswith((*_INSTALLED, "<frozen")) or "site-packages" in file or "dist-packages" in file:
                kind = "library"
            else:
                kind = "user"
            self._kinds[file] = kind
        return self._kinds[file]
