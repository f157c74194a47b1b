"""Makes another pack's function fit to travel to the workers."""

import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import folder_paths


def pickled(function: Callable[..., Any]) -> bytes:
    """With the code of whatever node packs define, since workers cannot import those."""
    folders = tuple(folder_paths.get_folder_paths("custom_nodes"))
    registered = cloudpickle.list_registry_pickle_by_value()
    packs = [
        module
        for name, module in list(sys.modules.items())
        # Not `getattr`, which would wake lazy modules.
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and file.startswith(folders)
        and module.__name__ in sys.modules
        and module.__name__ not in registered
    ]
    for module in packs:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    finally:
        for module in set(packs):
            cloudpickle.unregister_pickle_by_value(module)
