"""Tells whether calls reach a model that ComfyUI runs itself, or another node answers them."""

from collections.abc import Iterator
from contextlib import contextmanager

from comfy.patcher_extension import WrapperExecutor, WrappersMP

from .comfy_types import Options

_KEY = "distri_stock_calls"


class CallWatch:
    """A call is lost if it enters other nodes' wrappers of the denoiser, and does not pass them."""

    def __init__(self) -> None:
        self._has_applied = self._has_entered = self._has_passed = False

    @property
    def has_reached_model(self) -> bool:
        return self._has_applied and (self._has_passed or not self._has_entered)

    def apply(self, executor: WrapperExecutor, *args: object, **kwargs: object) -> object:
        self._has_applied = True
        return executor(*args, **kwargs)

    def enter(self, executor: WrapperExecutor, *args: object, **kwargs: object) -> object:
        self._has_entered = True
        return executor(*args, **kwargs)

    def let_pass(self, executor: WrapperExecutor, *args: object, **kwargs: object) -> object:
        self._has_passed = True
        return executor(*args, **kwargs)


@contextmanager
def watching_calls(model_options: Options) -> Iterator[CallWatch]:
    """Put the watch's wrappers beside those of other nodes. ComfyUI runs them in their order."""
    watch, options = CallWatch(), model_options.setdefault("transformer_options", {})
    others = options.get("wrappers", {})
    around_apply = others.get(WrappersMP.APPLY_MODEL, {})
    ours = {WrappersMP.APPLY_MODEL: {**around_apply, _KEY: [watch.apply]}}
    # These run within the forward, which a node may have compiled. So they come only if needed.
    if around_denoiser := others.get(WrappersMP.DIFFUSION_MODEL):
        first, last = {f"{_KEY}_first": [watch.enter]}, {_KEY: [watch.let_pass]}
        ours[WrappersMP.DIFFUSION_MODEL] = first | around_denoiser | last
    options["wrappers"] = others | ours
    try:
        yield watch
    finally:
        options["wrappers"] = others
