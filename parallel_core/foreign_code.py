"""Tells a pack's code from that of ComfyUI, of installed libraries and of this pack.

`functools.wraps` gives a replacement the names of what it replaces. So only a function's globals
and its file tell where it was written.
"""

import sys
from collections.abc import Iterator
from functools import lru_cache, partial, partialmethod
from types import CodeType, FunctionType, MethodType

_CORE = __name__.rpartition(".")[0]
_OURS = (f"{_CORE}.", f"{_CORE.removesuffix('parallel_core')}nodes.remote_model.")
_HOSTS = ("comfy", "torch")


def is_foreign(value: object) -> bool:
    """Whether calling `value` runs a pack's code, or a library's under the name of a host's."""
    return any(map(_is_foreign_part, parts_of(value)))


def is_foreign_class(cls: type) -> bool:
    return is_foreign_module(str(cls.__module__))


def is_foreign_module(name: str) -> bool:
    return not _is_installed(name, file_of_module(sys.modules.get(name)))


def file_of_module(module: object) -> str:
    """Return the path of a module's file, or an empty string if it has none."""
    # Asking a lazy module for `__file__` by `getattr` would make it import its contents.
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def parts_of(value: object) -> Iterator[object]:
    """Yield the functions and callable objects in a method, a partial or a decorated function."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        yield from parts_of(value.__func__)
    elif isinstance(value, property):
        yield from parts_of(value.fget)
    elif isinstance(value, partial | partialmethod):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from parts_of(part)
    elif isinstance(value, FunctionType):
        yield value
        yield from parts_of(vars(value).get("__wrapped__"))
    elif callable(value) or hasattr(type(value), "__get__"):
        yield value


def package_of(function: FunctionType) -> str:
    """Name the top-level package in which a function was written."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


@lru_cache(maxsize=64)
def code_as_written(cls: type, method: str) -> CodeType | None:
    """Read a method from the file of its class, where no pack has replaced it."""
    for base in cls.__mro__:
        loader = getattr(sys.modules.get(base.__module__), "__loader__", None)
        if method in vars(base) and loader and not is_foreign_class(base):
            code = loader.get_code(base.__module__)
            for name in (*base.__qualname__.replace(".<locals>", "").split("."), method):
                inner = (c for c in code.co_consts if isinstance(c, CodeType)) if code else ()
                code = next((c for c in inner if c.co_name == name), None)
            if code:
                return code
    return None


def _is_foreign_part(part: object) -> bool:
    if not isinstance(part, FunctionType):
        return is_foreign_class(part if isinstance(part, type) else type(part))
    if not _is_installed(str(part.__globals__.get("__name__")), part.__code__.co_filename):
        return True
    is_a_librarys = package_of(part) not in (*_HOSTS, *sys.stdlib_module_names)
    return is_a_librarys and str(part.__module__).partition(".")[0] in _HOSTS


def _is_installed(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    is_known = package in _HOSTS or package in sys.stdlib_module_names or module.startswith(_OURS)
    return is_known or "site-packages" in file or "dist-packages" in file
