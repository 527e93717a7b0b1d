"""The lines of the user's code that write a parameter, a buffer or an attribute, read from the source."""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_nanguard.core.model_index import ModelIndex
from lightning_nanguard.diagnosis.tracing.sites import Code, CodeOwners, Line
from lightning_nanguard.diagnosis.tracing.spelling import parsed

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning")
_REGISTERING = ("register_buffer", "register_parameter")
_ADDING = ("append", "appendleft", "extend", "insert", "update", "add")


@dataclass(frozen=True)
class Writers:
    """The last line that writes a value while the model is built, and the last one that does so afterwards."""

    at_start: Line | None = None
    later: Line | None = None


def writers_of(model: ModelIndex, path: str) -> Writers:
    """Each in the innermost object on the path whose class has such a line of the user's."""
    owners = CodeOwners(model)
    by_time: dict[bool, Line] = {}
    names = path.split(".")
    for depth, holder in reversed(list(enumerate(_holders(model, names)))):
        methods = [method for method in _methods(type(holder)) if owners.of(method[0]) is Code.USER]
        building = _called_from_constructor([function for _, function in methods])
        writes = {
            function.name in building: (file, node.lineno)
            for file, function in methods
            for node in sorted(_statements(function), key=lambda node: node.lineno)
            if _writes(node, names[depth:])
        }
        by_time = writes | by_time
    return Writers(by_time.get(True), by_time.get(False))


def attributes_read(line: Line) -> list[list[str]]:
    """Such as ["hparams", "tau"] for `self.hparams.tau`, in the function around a line. The nearest come first."""
    file, number = line
    around = [function for function in _functions_in(file) if function.lineno <= number <= (function.end_lineno or 0)]
    reads = [node for function in around[:1] for node in ast.walk(function) if isinstance(node, ast.Attribute)]
    reads.sort(key=lambda node: abs(node.lineno - number))
    return [_chain(node)[1:] for node in reads if _starts_at_self(node)]


def _holders(model: ModelIndex, names: list[str]) -> Iterator[Any]:
    """Each object on a path but the last."""
    holder: Any = model.module
    for name in names:
        if holder is not None:
            yield holder
        holder = getattr(holder, name, None)


def _methods(cls: type) -> Iterator[tuple[str, ast.FunctionDef]]:
    """With the file of each. Those of a base class come first."""
    bases = [base for base in reversed(cls.__mro__) if base.__module__.partition(".")[0] not in _FRAMEWORKS]
    members = [member for base in bases for member in vars(base).values() if inspect.isfunction(member)]
    for code in filter(None, (getattr(inspect.unwrap(member), "__code__", None) for member in members)):
        for function in _functions_in(code.co_filename):
            if _first_line(function) == code.co_firstlineno:
                yield code.co_filename, function


def _functions_in(file: str) -> Iterator[ast.FunctionDef]:
    return (node for node in ast.walk(parsed(file)) if isinstance(node, ast.FunctionDef))


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])


def _called_from_constructor(functions: list[ast.FunctionDef]) -> set[str]:
    constructors = [function for function in functions if function.name == "__init__"]
    used = {node.attr for each in constructors for node in ast.walk(each) if isinstance(node, ast.Attribute)}
    return {"__init__", *used}


def _statements(function: ast.FunctionDef) -> Iterator[ast.stmt]:
    kinds = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)
    return (node for node in ast.walk(function) if isinstance(node, kinds))


def _writes(statement: ast.stmt, names: list[str]) -> bool:
    if isinstance(statement, ast.Assign):
        return any(_is_own(target, names) for target in statement.targets)
    if isinstance(statement, ast.AugAssign | ast.AnnAssign):
        return _is_own(statement.target, names)
    call = getattr(statement, "value", None)
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return False
    first = call.args[0] if call.args else None
    if call.func.attr in _REGISTERING:
        return isinstance(first, ast.Constant) and first.value == names[0]
    is_in_place = call.func.attr.endswith("_") and call.func.attr != "requires_grad_"
    if is_in_place and not _starts_at_self(call.func.value):  # as nn.init.zeros_(self.weight) is
        return first is not None and _is_own(first, names) and ast.unparse(call.func.value).endswith("init")
    return (is_in_place or call.func.attr in _ADDING) and _is_own(call.func.value, names)


def _is_own(node: ast.expr, names: list[str]) -> bool:
    """Whether this is the value at that path from `self`, a part of it, or something that holds it."""
    if isinstance(node, ast.Tuple | ast.List):
        return any(_is_own(item, names) for item in node.elts)
    written = _chain(node)[1:]
    attributes = [name for name in names if not name.isdigit()] or names  # an index leaves no name in a chain
    return _starts_at_self(node) and bool(written) and all(map(operator.eq, written, attributes))


def _starts_at_self(node: ast.expr) -> bool:
    return _chain(node)[:1] == ["self"]


def _chain(node: ast.expr) -> list[str]:
    match node:
        case ast.Name():
            return [node.id]
        case ast.Attribute():
            return [*_chain(node.value), node.attr]
        case ast.Subscript():
            return _chain(node.value)
        case ast.Call():
            return _chain(node.func)
    return ["?"]
