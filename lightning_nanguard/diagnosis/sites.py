"""Which module, and which line of the user's code, an op belongs to."""

from __future__ import annotations

import bisect
import os
import sys
import sysconfig
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from lightning_nanguard.compat import pytorch as compat
from lightning_nanguard.layout import Layout

Line = tuple[str, int]

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_TORCH_FILES = {"function.py": "function", "checkpoint.py": "checkpoint"} | dict.fromkeys(
    ("_dynamo", "_compile.py", "_ops.py", "_tensor.py", "module.py", "_contextlib.py", "_jit_internal.py"), "plumbing"
)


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
        site, caller, recomputing = self._from_stack(sys._getframe(1))
        if node is not None:
            origin = self._of_node(node)
            if recomputing or site.module is not None:  # a checkpoint runs its forward again
                site, node = replace(site, module=site.module or origin.module), None
            else:  # a line of the user's on the stack is inside a custom Function's backward, or a hook
                site, caller = Site(origin.module, origin.user or site.user, site.user or origin.library), None
        number = compat.sequence_number()
        if not self._numbers or number > self._numbers[-1]:
            self._numbers.append(number)
            self._sites.append(replace(site, user=caller) if caller else site)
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

    def _from_stack(self, frame: FrameType | None) -> tuple[Site, Line | None, bool]:
        """The site; the line that applied the custom Function it is in, if any; and whether it is in a checkpoint."""
        module = user = caller = None
        libraries: dict[str, Line] = {}
        in_function = in_checkpoint = False
        while frame is not None and not (module is not None and user):
            code, line = frame.f_code, (frame.f_code.co_filename, frame.f_lineno)
            kind = self._kind(code.co_filename)
            if code.co_name == "_engine_run_backward" or (kind == "ours" and code.co_name == "go"):
                break
            if kind == "function" and code.co_name == "apply":
                in_function = not in_checkpoint
            elif kind == "checkpoint":
                in_checkpoint |= bool(user or libraries)
            elif kind == "user":
                user, caller = user or line, caller or (line if in_function else None)
            elif kind in ("torch", "library") and user is None:
                libraries.setdefault(kind, line)
            if code.co_name == "forward" and _is_of_function(frame):  # from torch 2.14, `apply` may leave no frame
                in_function = not in_checkpoint
            if module is None and code.co_argcount and code.co_varnames[0] == "self":
                module = self._names.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return Site(module, user, libraries.get("library") or libraries.get("torch")), caller, in_checkpoint

    def _kind(self, file: str) -> str:
        if file not in self._kinds:
            if file.startswith(_OURS):
                kind = "ours"
            elif file.startswith(_TORCH):
                kind = next((kind for part, kind in _TORCH_FILES.items() if part in file), "torch")
            elif file.startswith(self._project):
                kind = "user"
            elif file.startswith((*_INSTALLED, "<frozen")) or "site-packages" in file or "dist-packages" in file:
                kind = "library"
            else:
                kind = "user"
            self._kinds[file] = kind
        return self._kinds[file]


def _is_of_function(frame: FrameType) -> bool:
    """Whether this is a method of a custom autograd Function."""
    code = frame.f_code
    if code.co_varnames[:1] == ("self",):
        return False
    owner = frame.f_globals.get(code.co_qualname.partition(".")[0])
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return True
    return bool(code.co_argcount) and isinstance(frame.f_locals.get(code.co_varnames[0]), FunctionCtx)
