"""Turns the records among a denoiser's inputs into plain data, and back.

A record is an object of one of ComfyUI's model files that only holds values, such as MiniMax H3's
`PackedLayout`. As a dict, its tensors are like any others: they travel once in a run, also to
other machines, and a CUDA graph's key has their shapes and not the object's address.
"""

import sys
from typing import Any

from .. import nested

_CLASS = "distri_class"  # This entry of the dict holds the names of the record's module and class.


def as_data(value: object) -> Any:
    """Return a copy of `value` with a dict for each record. Other objects stay as they are."""

    def converted(leaf: object) -> object:
        cls = type(leaf)
        if not (_is_record_class(cls) and hasattr(leaf, "__dict__")):
            return leaf
        fields = as_data(vars(leaf))
        if not all(isinstance(field, nested.PLAIN_TYPES) for field in nested.leaves(fields)):
            return leaf
        return {_CLASS: (cls.__module__, cls.__name__), **fields}

    return nested.map_leaves(converted, value)


def restored(value: Any) -> Any:
    """The inverse of `as_data`. It imports nothing, and runs none of a class's code.

    A container without records is returned itself, since models write into their options.
    """
    if not _has_records(value):
        return value
    if not isinstance(value, dict):
        return type(value)(map(restored, value))
    fields = {key: restored(item) for key, item in value.items()}
    if _CLASS not in fields:
        return fields
    module, name = fields.pop(_CLASS)
    cls = getattr(sys.modules.get(module), name, None)
    if not (isinstance(cls, type) and _is_record_class(cls)):
        raise ValueError(f"A call holds a {module}.{name}, which this worker's ComfyUI lacks.")
    record: object = object.__new__(cls)
    vars(record).update(fields)
    return record


def _is_record_class(cls: type) -> bool:
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    return cls.__module__.startswith("comfy.ldm.") and not is_callable


def _has_records(value: object) -> bool:
    if isinstance(value, dict):
        return _CLASS in value or any(map(_has_records, value.values()))
    return isinstance(value, list | tuple) and any(map(_has_records, value))
