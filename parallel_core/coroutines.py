"""Runs several functions in turns on one thread, each pausing in the middle of a model's own code.

They are greenlets. Those share their thread, and so its CUDA stream, capture and inference mode.
The turns follow from the code alone and never from timing, so all ranks take them alike.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field

Suspend = Callable[[], AbstractContextManager[object]]


@dataclass
class Coroutine:
    """One of the functions that take turns. It lives until that function returns."""

    index: int
    is_last: bool
    pause: Callable[[], object]
    suspends: list[Suspend] = field(default_factory=list)


_current: contextvars.ContextVar[Coroutine | None] = contextvars.ContextVar("turn", default=None)


def current() -> Coroutine | None:
    """Return the coroutine that is running, or None outside `run_in_turns`."""
    return _current.get()


def run_in_turns(functions: Sequence[Callable[[], object]]) -> None:
    """Run each function until it gives way, one after another, and round again until all end."""
    # Imported here, so that a pack that was updated without its requirements still loads.
    from greenlet import getcurrent, greenlet

    runners = [greenlet(function) for function in functions]
    for index, runner in enumerate(runners):
        runner.gr_context = context = contextvars.copy_context()
        context.run(_current.set, Coroutine(index, runner is runners[-1], getcurrent().switch))
    try:
        while unfinished := [runner for runner in runners if not runner.dead]:
            for runner in unfinished:
                runner.switch()
    finally:
        # If one has raised, the others must leave their `with` blocks too.
        for runner in filter(None, runners):
            runner.throw()


def give_way() -> None:
    """Let each of the other coroutines take a turn."""
    coroutine = current()
    assert coroutine
    with ExitStack() as suspended:
        for suspend in reversed(coroutine.suspends):
            suspended.enter_context(suspend())
        coroutine.pause()


@contextmanager
def hidden_from_others(suspend: Suspend) -> Iterator[None]:
    """Within this, a change to shared state is undone by `suspend` during the others' turns."""
    coroutine = current()
    suspends = coroutine.suspends if coroutine else []
    suspends.append(suspend)
    try:
        yield
    finally:
        suspends.pop()
