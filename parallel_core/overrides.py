"""Attributes set on other people's objects, in a way that can be undone."""

from collections.abc import Iterator
from contextlib import contextmanager

_UNSET = object()


class Overrides:
    """Remembers what each attribute was. It lives as long as the change that it records."""

    def __init__(self) -> None:
        self._earlier: list[tuple[object, str, object]] = []

    def set(self, target: object, name: str, value: object) -> None:
        self._earlier.append((target, name, vars(target).get(name, _UNSET)))
        setattr(target, name, value)

    def targets(self, name: str) -> list[object]:
        """The objects whose attribute of that name has been set."""
        return [target for target, changed, _ in self._earlier if changed == name]

    def undo(self) -> None:
        while self._earlier:
            target, name, value = self._earlier.pop()
            if value is _UNSET:
                delattr(target, name)
            else:
                setattr(target, name, value)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within this, all attributes are as they were before. Then they are set again."""
        current = [(target, name, getattr(target, name)) for target, name, _ in self._earlier]
        self.undo()
        try:
            yield
        finally:
            for target, name, value in current:
                self.set(target, name, value)

    def __enter__(self) -> "Overrides":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
