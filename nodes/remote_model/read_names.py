"""Finds the options and arguments that a model's own code can read. The others need not travel.

Samplers and packs leave notes for themselves in `transformer_options`. Some cannot be pickled, and
some change at every step, which would cost a new CUDA graph each time. Watching the dict would not
tell them apart, as models copy it. But ComfyUI's models spell out each key that they read, so a key
that is nowhere in their code cannot affect the result.
"""

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from torch import nn

_MODEL_CODE = "comfy.ldm."


class ReadNames(NamedTuple):
    options: frozenset[str]  # These are keys of `transformer_options`.
    arguments: frozenset[str]  # These are keywords of the denoiser's call.


def names_read_by(network: nn.Module) -> ReadNames:
    """Return all that the network may read, and some more. Other nodes' code is not covered."""
    classes = {base for kind in set(map(type, network.modules())) for base in kind.__mro__}
    modules = {cls.__module__ for cls in classes}
    return _names_in(frozenset(m for m in modules if not m.startswith(("torch.", "builtins"))))


@cache
def _names_in(layer_modules: frozenset[str]) -> ReadNames:
    options: set[str] = set()
    arguments: set[str] = set()
    for code in _code_reached_from(layer_modules):
        strings = set(_strings_in(code.co_consts))
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if code.co_name == "__init__":
            parameters = ()
        arguments.update(strings, parameters)
        # LTX passes all options on as keywords, which only a function with `**kwargs` can take.
        options.update(strings, parameters if code.co_flags & inspect.CO_VARKEYWORDS else ())
    return ReadNames(frozenset(options), frozenset(arguments))


def _code_reached_from(module_names: frozenset[str]) -> Iterator[CodeType]:
    """Yield all code of these modules, and of the other model files that they import."""
    waiting, seen = list(module_names), set(module_names)
    while waiting:
        module = sys.modules.get(waiting.pop())
        imported: set[str] = set()
        for code in _code_of(module) if module else ():
            imported.update(code.co_names)  # A dotted import leaves its full name here.
            yield code
        for value in list(vars(module).values()) if module else ():
            if isinstance(value, ModuleType):
                imported.add(value.__name__)
            elif isinstance(value, type | FunctionType):
                imported.add(value.__module__)
        new = {name for name in imported - seen if str(name).startswith(_MODEL_CODE)}
        seen |= new
        waiting += new


def _code_of(module: ModuleType) -> Iterator[CodeType]:
    """Ask the loader, since decorators hide some functions from the module's namespace."""
    get_code = getattr(module.__loader__, "get_code", None)  # A folder without a file has none.
    waiting = [get_code(module.__name__)] if get_code else []
    while waiting:
        code = waiting.pop()
        yield code
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings_in(item)
