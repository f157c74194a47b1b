"""Nodes for the tests: stand-ins for other models and packs, and a window into the server."""

import importlib
import pkgutil

from .basics import NODE_CLASS_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS"]

# Each module registers its nodes as it is imported.
for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{module.name}", __name__)
