"""Finds the code that a node's class can run, and the pack that a piece of code belongs to.

ComfyUI does not record which node has added a patch or an option. So the nodes' code is read,
without running it, for the functions that it reaches and the names and strings in them.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType

import folder_paths

from ...parallel_core.foreign_code import file_of_module

# A clue to a node is the code of a function that it uses, or else a name or a string in its code.
Clue = CodeType | str


def pack_of(value: object) -> str | None:
    """Name the folder in custom_nodes that defines a function, class, module or instance."""
    return _pack_at(_file_of(definition_of(value)))


def definition_of(value: object) -> FunctionType | type | ModuleType:
    """Return the function or class whose code runs when `value` is used."""
    while isinstance(value, MethodType | staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, FunctionType | type | ModuleType):
        return value
    inner = getattr(value, "func", None)  # A partial has this.
    return definition_of(inner) if callable(inner) else type(value)


def clues_to(value: object) -> set[Clue]:
    """Return what the code of a node that has made `value` would hold."""
    definition = definition_of(value)
    # Two packs may use one name, so a pack's code is known by itself. ComfyUI's own code is not
    # followed beyond a node's file, so its name must serve too.
    codes: set[Clue] = {function.__code__ for function in _functions_of(definition)}
    if codes and pack_of(definition):
        return codes
    if str(definition.__module__).partition(".")[0] in ("builtins", "torch"):
        return set()  # Any node might use these.
    return codes | {definition.__qualname__.partition(".")[0]}


@cache
def clues_in(node: type) -> Mapping[Clue, int]:
    """Map each clue in a node's code to the number of calls that lie between the node and it."""
    entry = inspect.getattr_static(node, "execute", None) or inspect.getattr_static(
        node, getattr(node, "FUNCTION", ""), None
    )
    start = definition_of(entry)
    home = _home_of(start)
    distances: dict[Clue, int] = {}
    queue = deque((function, node, 0) for function in _functions_of(start))
    while queue:
        function, owner, distance = queue.popleft()
        if function.__code__ in distances:
            continue
        clues = list(_clues_in_code(function.__code__))
        for clue in clues:
            distances.setdefault(clue, distance)
        for used in _used_by(function, owner, [clue for clue in clues if isinstance(clue, str)]):
            if _home_of(used) == home:
                next_owner = used if isinstance(used, type) else owner
                queue.extend((f, next_owner, distance + 1) for f in _functions_of(used))
    return distances


@cache
def clues_in_pack(pack: str) -> frozenset[Clue]:
    """Return the clues in all functions of a pack, for code that no node is seen to reach."""
    modules = [m for m in list(sys.modules.values()) if isinstance(m, ModuleType)]
    values = (v for m in modules if pack_of(m) == pack for v in list(vars(m).values()))
    own = (v for v in values if isinstance(v, FunctionType | type) and pack_of(v) == pack)
    functions = (function for value in own for function in _functions_of(value))
    return frozenset(clue for f in functions for clue in _clues_in_code(f.__code__))


def _clues_in_code(code: CodeType) -> Iterator[Clue]:
    yield code
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _clues_in_code(constant)
        else:  # The keys of a dict or of keyword arguments are one tuple.
            parts = constant if isinstance(constant, tuple | frozenset) else [constant]
            yield from (part for part in parts if isinstance(part, str))


def _used_by(
    function: FunctionType, owner: type, names: Iterable[str]
) -> Iterator[FunctionType | type]:
    """Yield what `names` may mean in `function`: globals, and members of its class or modules."""
    names = set(names)
    values = [function.__globals__[name] for name in names & function.__globals__.keys()]
    for scope in [*owner.__mro__, *(v for v in values if isinstance(v, ModuleType))]:
        values += [vars(scope)[name] for name in names & vars(scope).keys()]
    values.append(getattr(function, "__wrapped__", None))  # A decorator hides the node's own code.
    kinds = FunctionType | type | staticmethod | classmethod
    for value in values:
        if isinstance(value, kinds) and not isinstance(used := definition_of(value), ModuleType):
            yield used


def _functions_of(definition: FunctionType | type | ModuleType) -> list[FunctionType]:
    """Return the function itself, or those methods of a class that lie in the same pack or file."""
    if not isinstance(definition, type):
        return [definition] if isinstance(definition, FunctionType) else []
    members = (member for base in definition.__mro__ for member in vars(base).values())
    kinds = FunctionType | staticmethod | classmethod
    methods = (definition_of(member) for member in members if isinstance(member, kinds))
    home = _home_of(definition)
    return [f for f in methods if isinstance(f, FunctionType) and _home_of(f) == home]


def _home_of(definition: FunctionType | type | ModuleType) -> str:
    """Return the pack that holds a definition, or its file if it is in no pack."""
    file = _file_of(definition)
    return _pack_at(file) or file


def _file_of(definition: FunctionType | type | ModuleType) -> str:
    if isinstance(definition, FunctionType):
        return definition.__code__.co_filename  # `functools.wraps` falsifies `__module__`.
    module = sys.modules.get(definition.__module__) if isinstance(definition, type) else definition
    return file_of_module(module)


@cache
def _pack_at(file: str) -> str | None:
    path = PurePath(file)
    for folder in folder_paths.get_folder_paths("custom_nodes"):
        if path.is_relative_to(folder):
            return path.relative_to(folder).parts[0].removesuffix(".py")
    return None
