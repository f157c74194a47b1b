"""Finds the methods and functions that a network can run, and those that a pack has replaced.

The code is read, and not run. It begins at the layers' forwards, and follows each name that a
function looks up: a global, an attribute of a module, or a method of one of the network's classes.
So a pack that replaces a sampler, a text encoder or another family's classes goes unnoticed.
"""

import dis
import operator
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import NamedTuple, TypeGuard
from weakref import WeakKeyDictionary

from torch import nn

from ...parallel_core.foreign_code import (
    is_foreign,
    is_foreign_class,
    is_foreign_module,
    package_of,
    parts_of,
)

Owner = type | ModuleType

# These modules manage the devices, memory and weights of their own process, or are Python's own.
# What packs put in their place is meant for the host.
_MANAGEMENT = {
    *("comfy.model_management", "comfy.memory_management", "comfy.pinned_memory", "comfy.float"),
    *("comfy.model_prefetch", "comfy.model_patcher", "comfy.patcher_extension", "comfy.lora"),
    *(sys.stdlib_module_names - {"math"}),
}
_CASTS = ("cast_to", "cast_to_device")  # These two are in those modules, and weights pass them.
# Of `nn.Module`'s own methods only these take part in a call. The others move or list weights.
_CALLING = ("forward", "__call__", "_call_impl")
_FOLLOWED = ("comfy.", "torch.nn.functional", "torch.nn.modules.")


def _stock_functions() -> dict[tuple[str, str], object]:
    names = [name for name in sys.modules if name.startswith(_FOLLOWED)]
    return {
        (module, name): value
        for module in names
        for name, value in vars(sys.modules[module]).items()
        if isinstance(value, FunctionType | BuiltinFunctionType)
    }


# A pack may put one of ComfyUI's own functions in the place of another, as one that chooses the
# attention kernel does. Only a comparison with this shows that.
_AT_IMPORT = _stock_functions()
_known: "WeakKeyDictionary[nn.Module, ModelCode]" = WeakKeyDictionary()


class ModelCode:
    """The code that a network could run when this was made. `is_current` tells if it still is.

    Attributes:
        classes: Those of the layers, and of the objects that hold more of their code.
        replaced: What stands in the place of stock code, by its class or module and its name.
    """

    def __init__(
        self,
        classes: Collection[type],
        entries: Iterable[tuple[type, str]],
        functions: Iterable[object] = (),
    ) -> None:
        """The search begins at the methods in `entries`, and in the code of `functions`."""
        self.replaced: dict[tuple[Owner, str], object] = {}
        self.classes, self._entries = classes, frozenset(entries)
        self._seen: dict[tuple[Owner, str], object] = {}
        self._followed: set[object] = set()
        self._method_names: set[str] = {"forward"}  # Each forward that counts is an entry.
        for cls, name in self._entries:
            self._look_up_method(cls.__mro__, name)
        for function in functions:
            self._follow(function)
        self._tables = [(vars(owner), name) for owner, name in self._seen]

    @classmethod
    def of(cls, network: nn.Module, entry: str) -> "ModelCode":
        """Begin at the network's method `entry`, which may lie inside its forward."""
        layers = list(network.modules())
        # A layer may keep some of its code in an object, such as a patchifier.
        kept = {type(value) for layer in layers for value in vars(layer).values()}
        helpers = {kind for kind in kept if kind.__module__.startswith("comfy.ldm.")}
        inner = set(map(type, layers[1:]))
        entries = [(type(network), entry), *((kind, name) for kind in inner for name in _CALLING)]
        return cls({type(network), *inner, *helpers}, entries)

    def is_current(self) -> bool:
        now = [table.get(name) for table, name in self._tables]
        return all(map(operator.is_, now, self._seen.values()))

    def read_anew(self, functions: Iterable[object] = ()) -> "ModelCode":
        """Read the same network's code as it is now, and all that `functions` lead to."""
        return ModelCode(self.classes, self._entries, functions)

    def with_entry(self, cls: type, name: str) -> "ModelCode":
        is_known = (cls, name) in self._entries
        return self if is_known else ModelCode(self.classes, [*self._entries, (cls, name)])

    def replaced_constructors(self) -> dict[str, object]:
        """Return, by a name for messages, what has made the network other than a worker's is."""
        found: dict[str, object] = {}
        for base in {base for cls in self.classes for base in cls.__mro__}:
            if is_foreign_class(base):
                found[f"the class {base.__name__}"] = base
            elif base.__module__.startswith("comfy.") and is_foreign(vars(base).get("__init__")):
                found[f"the replaced {base.__name__}.__init__"] = vars(base)["__init__"]
        return found

    def _look_up_method(self, bases: tuple[type, ...], name: str) -> None:
        for index, base in enumerate(bases):
            if (method := self._look_up(base, name)) is None:
                continue
            functions = [part for part in parts_of(method) if isinstance(part, FunctionType)]
            # A replacement may call the method that it hides, and that one may call its parent's.
            if (base, name) in self.replaced or any(
                name in _lookups(function.__code__).attributes for function in functions
            ):
                self._look_up_method(bases[index + 1 :], name)
            return

    def _look_up(self, owner: Owner, name: str) -> object:
        value = vars(owner).get(name)
        is_managing = owner.__name__ in _MANAGEMENT and name not in _CASTS
        if is_managing or isinstance(value, ModuleType) or (owner, name) in self._seen:
            return None if is_managing else value
        if value is None or any(True for _ in parts_of(value)):
            self._seen[owner, name] = value
            if value is not None and _is_replaced(owner, name, value):
                self.replaced[owner, name] = value
            self._follow(value)
        return value

    def _follow(self, value: object) -> None:
        for function in parts_of(value):
            if not isinstance(function, FunctionType) or function in self._followed:
                continue
            self._followed.add(function)
            name = str(function.__globals__.get("__name__"))
            is_stock = name.startswith(_FOLLOWED) and name not in _MANAGEMENT
            if (is_stock and name != nn.Module.__module__) or is_foreign(function):
                self._read(function, sys.modules.get(name) if is_stock else None)

    def _read(self, function: FunctionType, stock_module: ModuleType | None) -> None:
        """A pack's own globals travel with its functions, so they are no places to watch."""
        lookups = _lookups(function.__code__)
        for first, *attributes in lookups.globals:
            if stock_module:
                value = self._look_up(stock_module, first)
            else:
                self._follow(value := function.__globals__.get(first))
            for name in attributes:
                if not _has_places(value):
                    break
                value = self._look_up(value, name)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                self._follow(cell.cell_contents)
        for name in lookups.attributes - self._method_names:
            self._method_names.add(name)
            if not hasattr(nn.Module, name):
                for cls in [cls for cls in self.classes if hasattr(cls, name)]:
                    self._look_up_method(cls.__mro__, name)


def _has_places(value: object) -> TypeGuard[Owner]:
    """Whether `value` is a module or a class that a worker has too."""
    if isinstance(value, ModuleType):
        return not is_foreign_module(value.__name__)
    return isinstance(value, type) and value.__module__.startswith(_FOLLOWED)


def _is_replaced(owner: Owner, name: str, value: object) -> bool:
    if is_foreign(value):
        return True
    module = owner.__module__ if isinstance(owner, type) else owner.__name__
    # A pack may put a library's kernel in the place of torch's, as SageAttention's often is.
    package = package_of(value) if isinstance(value, FunctionType) else "torch"
    if module.partition(".")[0] == "torch" and package not in ("torch", *sys.stdlib_module_names):
        return True
    earlier = _AT_IMPORT.get((owner.__name__, name), value)
    return earlier is not value and not is_foreign(earlier)


class _Lookups(NamedTuple):
    globals: frozenset[tuple[str, ...]]  # Each has a global's name, and its attributes' names.
    attributes: frozenset[str]


@lru_cache(maxsize=4096)
def _lookups(code: CodeType) -> _Lookups:
    chains: list[list[str]] = []
    attributes, is_in_chain = set(), False
    for instruction in _instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            chains.append([instruction.argval])
            is_in_chain = True
        elif instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            is_in_chain = is_in_chain and instruction.opname == "EXTENDED_ARG"
        elif is_in_chain:
            chains[-1].append(instruction.argval)
        else:
            attributes.add(instruction.argval)
    return _Lookups(frozenset(map(tuple, chains)), frozenset(attributes))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def runs_replaced_code(network: nn.Module) -> bool:
    """Whether a pack has replaced any code of a ControlNet or a decoder."""
    code = _known.get(network)
    if not (code and code.is_current()):
        code = _known[network] = ModelCode.of(network, "forward")
    return bool(code.replaced or code.replaced_constructors())
