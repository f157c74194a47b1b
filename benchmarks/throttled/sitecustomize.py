"""Python runs this as it starts, in the processes of `throttle.throttled`.

A worker imports the package by its location, so the throttle waits until the transport is imported.
"""

import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


class _ThrottlingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        runpy.run_path(str(Path(__file__).resolve().parents[1] / "throttle.py"))["install"](module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.endswith("parallel_core.comm.shm_buffer"):
            return None
        spec = PathFinder.find_spec(name, path)
        assert spec and spec.origin
        spec.loader = _ThrottlingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
