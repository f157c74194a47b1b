"""Nodes for the tests: stand-ins for other models and packs, and a window into the server."""

from . import basics, controls, inference, layers, media, packs, reset, routes, stand_ins, templates

__all__ = [
    "NODE_CLASS_MAPPINGS",
    "controls",
    "inference",
    "layers",
    "media",
    "packs",
    "reset",
    "routes",
    "stand_ins",
    "templates",
]
NODE_CLASS_MAPPINGS = basics.NODE_CLASS_MAPPINGS
