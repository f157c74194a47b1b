"""Attributes set on other people's objects, in a way that can be undone."""

from typing import Any

_UNSET = object()


class Overrides:
    def __init__(self) -> None:
        self._earlier: list[tuple[Any, str, Any]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        self._earlier.append((target, name, vars(target).get(name, _UNSET)))
        setattr(target, name, value)

    def undo(self) -> None:
        while self._earlier:
            target, name, value = self._earlier.pop()
            if value is _UNSET:
                delattr(target, name)
            else:
                setattr(target, name, value)

    def __enter__(self) -> "Overrides":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
