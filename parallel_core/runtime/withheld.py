"""Stands in for an option that cannot travel, in a call with other nodes' code.

No reading of that code could show that it leaves the option alone, as it may compute the key. So
the key stays, and tests of its presence come out as in ComfyUI. Any use of the value ends the call.
"""

import sys
from typing import Any, NamedTuple, NoReturn

from ..layers.model_patches import PatchRejected

# These packages ask every value of a call for its class, and then leave this one alone.
_ONLY_SORTING = (__name__.partition(".")[0], "torch")
_OPERATORS = (
    *("bool", "len", "iter", "next", "contains", "getitem", "setitem", "delitem", "enter"),
    *("str", "format", "hash", "int", "float", "index", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + name for side in ("", "r") for name in ("add", "sub", "mul", "truediv", "matmul")),
    *("setattr", "delattr"),
)


class Withheld(NamedTuple):
    """What the host tells of such a value."""

    option: str
    class_name: str
    is_callable: bool


class Tripwire:
    """The base of a worker's stand-ins. Each has a class of its own, which notes any use."""

    option: str
    was_used = False  # The code that has used it may have caught the exception.

    @classmethod
    def trip(cls, *_: object, **__: object) -> NoReturn:
        cls.was_used = True
        raise PatchRejected(f"{PatchRejected.READS_OPTION}{cls.option}")

    __torch_function__ = trip

    def __getattribute__(self, name: str) -> Any:
        """`isinstance` asks for `__class__` before it answers no, and that is a use too."""
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if name == "__class__" and asker.partition(".")[0] in _ONLY_SORTING:
            return type(self)
        return type(self).trip()


def tripwire_for(withheld: Withheld) -> Tripwire:
    operators = (*_OPERATORS, "call") if withheld.is_callable else _OPERATORS

    def trip(self: Tripwire, *_: object, **__: object) -> NoReturn:
        type(self).trip()

    members = {f"__{name}__": trip for name in operators}
    return type(withheld.class_name, (Tripwire,), members | {"option": withheld.option})()
