"""Keeps all work with a denoiser's weights out of the host, where they are views without LoRAs.

ComfyUI and other nodes call more of a denoiser than its forward. `extra_conds`, for example, runs
the text refiners of MiniMax H3 and Anima, and LTX's connectors. So each method of the denoiser and
of its layers starts in the host, and is stopped before it computes with a weight:

- One that needs no weight, such as a patchifier, runs to its end in the host.
- Any other then runs in the workers, and so does one that an object patch has replaced.

Under Auto, what the workers cannot do runs in ComfyUI, which then holds real weights.
"""

import inspect
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from ...parallel_core import nested
from ...parallel_core.comfyui import input_objects
from ...parallel_core.comfyui.loader import seam_of
from ...parallel_core.nested import Inputs
from ...parallel_core.policies.comfy_host import STATEFUL_METHODS
from ...parallel_core.runtime.payloads import MethodCall
from .call_builder import objects_in
from .refusals import RefusedUnderAnyPlan

if TYPE_CHECKING:
    from .fallback import Fallback

# An `InWorkers` has the workers run a method, and returns its output.
InWorkers = Callable[[MethodCall], object]

_IS_REAL = "distri_is_real"


def redirect_methods(
    denoiser: nn.Module,
    in_workers: InWorkers,
    fallback: "Fallback | None" = None,
    replaced: Container[str] = (),
) -> None:
    """Wrap the methods of the host's denoiser and of its layers, for as long as it lives.

    `replaced` always has the paths of the methods that only the workers have in their present form.
    """
    family = type(denoiser).__name__
    for path, layer in denoiser.named_modules():
        if next(layer.parameters(), None) is None:
            continue
        cls: type = type(layer)
        for name in _methods_of(cls):
            # The denoiser's forward runs ComfyUI's wrappers in the host, on its way to the seam.
            is_forward = layer is denoiser and name in ("forward", seam_of(denoiser))
            if not is_forward and name not in vars(layer):
                setattr(
                    layer,
                    name,
                    RedirectedMethod(family, layer, path, name, in_workers, fallback, replaced),
                )


def mark_as_real(weight: Tensor) -> None:
    """Let the host compute with `weight`, which is on its device and has its LoRAs."""
    setattr(weight, _IS_REAL, True)


@cache
def _methods_of(cls: Any) -> list[str]:
    """Name a class's forward and its own methods.

    Those of torch's layers and of ComfyUI's operations are left out, as they serve loading, LoRAs
    and merges, which do read the file's values.
    """
    own = [base for base in cls.__mro__ if not base.__module__.startswith(("torch.", "comfy.ops"))]
    names = {name for base in own for name in vars(base) if not hasattr(nn.Module, name)}
    methods = [name for name in names if inspect.isfunction(inspect.getattr_static(cls, name))]
    return methods if cls.forward is nn.Module.forward else [*methods, "forward"]


class RedirectedMethod:
    """Stands for one method of one of the host's layers. It holds the layer weakly."""

    # `functools.wraps` would copy a `__dict__` into a pack's wrapper, which then could not travel.
    __slots__ = ("_fallback", "_family", "_in_workers", "_layer", "_path", "_replaced", "name")

    def __init__(
        self,
        family: str,
        layer: nn.Module,
        layer_path: str,
        name: str,
        in_workers: InWorkers,
        fallback: "Fallback | None",
        replaced: Container[str],
    ) -> None:
        self._family, self._layer, self._in_workers = family, weakref.ref(layer), in_workers
        self.name, self._path = name, f"{layer_path}.{name}".lstrip(".")
        self._fallback, self._replaced = fallback, replaced

    @property
    def layer(self) -> nn.Module | None:
        return self._layer()

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """The layer's own method. `inspect.signature` looks for it under this name."""
        layer = self._layer()
        return getattr(type(layer), self.name).__get__(layer)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a bound method does, so that a model patch is seen to hold the layer."""
        return getattr, (self._layer(), self.name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self._fallback and self._fallback.is_in_comfyui:
            return self.__wrapped__(*args, **kwargs)
        if self.name in STATEFUL_METHODS:
            return self._leave_to_workers([*args], kwargs)
        # Another mode than ours is a trace on the meta device, which reads no weight's values.
        if mode := _get_current_dispatch_mode():
            if isinstance(mode, _StopAtWeights) and self._path in self._replaced:
                raise _NeedsWeights
            if isinstance(mode, _StopAtWeights) and self.name == "forward":
                _stop_at_weights(self._own_weights())  # A quantised layer may skip the dispatcher.
            return self.__wrapped__(*args, **kwargs)
        # The attempt in the host may write into its arguments before it comes to a weight.
        given = nested.map_tensors(torch.clone, [list(args), kwargs])
        try:
            with _StopAtWeights():
                return self(*args, **kwargs)
        except _NeedsWeights:
            pass
        return self._leave_to_workers(*given)

    def _leave_to_workers(self, args: list[object], kwargs: Inputs) -> object:
        in_workers = partial(self._call_in_workers, *input_objects.as_data([args, kwargs]))
        if self._fallback is None:
            return in_workers()
        return self._fallback.attempt(in_workers, partial(self.__wrapped__, *args, **kwargs))

    def _call_in_workers(self, args: list[object], kwargs: Inputs) -> object:
        if self.name in STATEFUL_METHODS:
            self._refuse("makes state that the model changes from call to call")
        if objects := objects_in([args, kwargs]):
            self._refuse(f"takes a {type(objects[0]).__name__}, which cannot travel to the workers")
        output = self._in_workers(MethodCall(path=self._path, args=args, kwargs=kwargs))
        device = next((tensor.device for tensor in nested.tensors([args, kwargs])), "cpu")
        return input_objects.restored(nested.map_tensors(lambda t: t.to(device), output))

    def _own_weights(self) -> Iterator[nn.Parameter]:
        layer = self._layer()
        assert layer is not None
        return layer.parameters(recurse=False)

    def _refuse(self, reason: str) -> NoReturn:
        raise RefusedUnderAnyPlan(
            f"A node or sampler calls {self._family}.{self._path} outside the model's forward. "
            f"That {reason}. Bypass the node, or run this workflow without Distri's nodes."
        )


class _NeedsWeights(BaseException):
    """Ends an attempt in the host. Were it an `Exception`, the model's code might catch it."""


class _StopAtWeights(TorchDispatchMode):
    """Lets operators run, until one is given a view of the file."""

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Inputs | None = None,
    ) -> object:
        _stop_at_weights(nested.tensors([args, kwargs]))
        return func(*args, **kwargs or {})


def _stop_at_weights(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter) and not (tensor.is_meta or hasattr(tensor, _IS_REAL)):
            raise _NeedsWeights
