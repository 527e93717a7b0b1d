"""Which module, and which line of the user's code, an op belongs to."""

from __future__ import annotations

import bisect
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from lightning_nanguard import records
from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.diagnosis.tracing.spelling import called_at
from lightning_nanguard.utils import torch_compat

Line = tuple[str, int]


class Code(Enum):
    """Whose file a frame is in."""

    USER = auto()
    LIBRARY = auto()
    TORCH = auto()
    AUTOGRAD_FUNCTION = auto()
    CHECKPOINT = auto()
    PLUMBING = auto()  # ours, and those parts of torch that only pass a call on


_OURS = os.path.dirname(records.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_TORCH_WRAPPERS = (os.path.join(_TORCH, "nn", ""), os.path.join(_TORCH, "functional.py"))
_TORCH_PLUMBING = ("_dynamo", "_compile.py", "_ops.py", "_tensor.py", "module.py", "_contextlib.py", "_jit_internal.py")
_TORCH_FILES = {
    "function.py": Code.AUTOGRAD_FUNCTION,
    "checkpoint.py": Code.CHECKPOINT,
    **dict.fromkeys(_TORCH_PLUMBING, Code.PLUMBING),
}


@dataclass(frozen=True)
class Site:
    """Where an op ran.

    Attributes:
        module: The innermost one.
        user: The innermost line of the user's.
        library: The line of a library, or else of torch, inside that call.
        in_backward: The user's own line in the backward of a custom Function, or in a hook.
        first_node: For the gradient of a gradient, the autograd node of the first.
        instruction: Of `user`, unless that line calls a module.
    """

    module: str | None = None
    user: Line | None = None
    library: Line | None = None
    in_backward: Line | None = None
    first_node: str | None = None
    instruction: tuple[CodeType, int] | None = field(default=None, compare=False)

    @property
    def line(self) -> Line | None:
        """The user's or, where no code of theirs is running, that of a library other than torch."""
        return self.user or (self.library if self.library and not self.library[0].startswith(_TORCH) else None)

    @property
    def telling_library(self) -> Line | None:
        """The library's line, unless it is `line` or only one of torch's wrappers around the op."""
        if self.library in (None, self.line) or self.library is None:
            return None
        return None if self.user and self.library[0].startswith(_TORCH_WRAPPERS) else self.library

    @property
    def called(self) -> str | None:
        """The function that the user's line calls."""
        return called_at(*self.instruction) if self.instruction else None


def is_installed(file: str) -> bool:
    return file.startswith((*_INSTALLED, "<frozen")) or "site-packages" in file or "dist-packages" in file


class CodeOwners:
    """Tells the user's files from those of libraries. A project that is installed is still the user's."""

    def __init__(self, model: ModelIndex) -> None:
        package = sys.modules.get(type(model.module).__module__.partition(".")[0])
        folders = getattr(package, "__path__", None) or [getattr(package, "__file__", None) or "\0"]
        self._project = () if getattr(package, "__name__", "").endswith("lightning") else tuple(folders)
        self.of = functools.cache(self._of)

    def _of(self, file: str) -> Code:
        if file.startswith(_OURS):
            return Code.PLUMBING
        if file.startswith(_TORCH):
            return next((code for part, code in _TORCH_FILES.items() if part in file), Code.TORCH)
        return Code.LIBRARY if is_installed(file) and not file.startswith(self._project) else Code.USER


class Sites:
    """Reads the Python stack. A backward op gets the site of the forward op that made its autograd node.

    Args:
        outermost: The frame that runs the replay. Those around it are no part of the step.
    """

    def __init__(self, model: ModelIndex, outermost: FrameType) -> None:
        self._names = model.module_names
        self._owners = CodeOwners(model)
        self._outermost = id(outermost)  # the frame holds this object, and a cycle would keep the replay's memory
        self._numbers: list[int] = []
        self._sites: list[Site] = []
        self._in_place: list[tuple[int, Site]] = []

    def here(self, writes: bool) -> tuple[Site, Any]:
        """The site of the op being dispatched, and the autograd node that runs it if it is part of backward."""
        node = torch_compat.running_node()
        site, caller, recomputing = self._from_stack(sys._getframe(1))
        if node is not None:
            origin = self._of_node(node)
            if recomputing or site.module is not None:  # a checkpoint runs its forward again
                site = replace(site, module=site.module or origin.module)
                node = None
            else:  # a line of the user's on the stack is inside a custom Function's backward, or a hook
                site = replace(origin, user=origin.user or site.user, in_backward=site.user if origin.user else None)
                caller = None
        number = torch_compat.sequence_number()
        if not self._numbers or number > self._numbers[-1]:
            self._numbers.append(number)
            self._sites.append(_for_new_node(site, caller, node))
        if writes and node is None:
            self._in_place.append((number, site))
        return site, node

    def of_frames(self, frames: Iterable[tuple[FrameType, int]]) -> Site:
        """For a traceback or a stack that has ended, given innermost first, with each frame's line."""
        module = user = library = None
        for frame, number in frames:
            line = frame.f_code.co_filename, number
            owner = self._owners.of(line[0])
            if owner is Code.USER:
                user = user or line
            elif owner in (Code.TORCH, Code.LIBRARY) and user is None:
                library = library or line
            if module is None:
                module = self._names.get(id(frame.f_locals.get("self")))
        return Site(module, user, library)

    def _of_node(self, node: Any) -> Site:
        number = torch_compat.sequence_number(node)
        if node.name().endswith("CopySlices"):  # made only after its in-place op has run
            return next((site for seen, site in reversed(self._in_place) if seen < number), Site())
        index = bisect.bisect_right(self._numbers, number) - 1
        return self._sites[index] if index >= 0 and "AccumulateGrad" not in node.name() else Site()

    def _from_stack(self, frame: FrameType | None) -> tuple[Site, Line | None, bool]:
        """The site; the line that applied the custom Function it is in, if any; and whether it is in a checkpoint."""
        module = user = caller = instruction = None
        libraries: dict[Code, Line] = {}
        in_function = in_checkpoint = in_module = False
        while frame is not None and id(frame) != self._outermost and not (module is not None and user):
            code = frame.f_code
            if code.co_name == torch_compat.BACKWARD_ENTRY:
                break
            line = code.co_filename, frame.f_lineno
            owner = self._owners.of(code.co_filename)
            if owner is Code.AUTOGRAD_FUNCTION and code.co_name == "apply":
                in_function = not in_checkpoint
            elif owner is Code.CHECKPOINT:
                in_checkpoint |= bool(user or libraries)
            elif owner is Code.USER:
                if user is None and not in_module:
                    instruction = code, frame.f_lasti
                user = user or line
                if in_function:
                    caller = caller or line
            elif owner in (Code.TORCH, Code.LIBRARY) and user is None:
                libraries.setdefault(owner, line)
            if code.co_name == "forward" and _is_of_function(frame):  # from torch 2.14, `apply` may leave no frame
                in_function = not in_checkpoint
            in_module |= code.co_name == torch_compat.MODULE_CALL
            if module is None and code.co_argcount and code.co_varnames[0] == "self":
                module = self._names.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        library = libraries.get(Code.LIBRARY) or libraries.get(Code.TORCH)
        return Site(module, user, library, instruction=instruction), caller, in_checkpoint


def _for_new_node(site: Site, caller: Line | None, running: Any) -> Site:
    if caller:
        return replace(site, user=caller, instruction=None)
    if running is None or site.first_node or site.in_backward:
        return replace(site, user=site.in_backward or site.user, in_backward=None)
    return replace(site, first_node=running.name().rpartition(":")[2])


def _is_of_function(frame: FrameType) -> bool:
    """Whether this is a method of a custom autograd Function."""
    code = frame.f_code
    if code.co_varnames[:1] == ("self",):
        return False
    owner = frame.f_globals.get(code.co_qualname.partition(".")[0])
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return True
    return bool(code.co_argcount) and isinstance(frame.f_locals.get(code.co_varnames[0]), FunctionCtx)
