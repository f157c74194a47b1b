"""Runs a model on the meta device, where tensors are only shapes and no weight is read."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .. import nested
from ..layers.tensor.sharding import width_of
from ..nested import Inputs
from ..overrides import Overrides

META = torch.device("meta")

SCALAR_READS = {"item", "_local_scalar_dense", "is_nonzero"}  # These return a tensor's one value.
# The result of the others here depends on all of a tensor's values, or its shape does.
_READS = {*SCALAR_READS, "equal", "nonzero", "bincount"}
_MOST_INDICES = 2**20  # A larger tensor of integers would take too long to compute.


class ReadsValues(RuntimeError):
    """The model needs the values of a tensor that has none."""


def meta_inputs(inputs: Inputs) -> Inputs:
    """Move a call to the meta device. Small tensors stay real: models read lengths from them."""

    def moved(tensor: Tensor) -> Tensor:
        stays = (tensor.ndim <= 2 or _is_index(tensor)) and not tensor.is_meta
        return tensor.to("cpu" if stays else META, copy=True)

    return nested.map_tensors(moved, inputs)


def _is_index(tensor: Tensor) -> bool:
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    return is_integer and tensor.numel() <= _MOST_INDICES


class RealIndices(TorchFunctionMode):
    """Keeps the indices and masks that a model makes on the CPU, so that it can read them back."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        output = func(*args, **kwargs or {})
        if not (isinstance(output, Tensor) and output.is_meta and _is_index(output)):
            return output
        if any(tensor.is_meta for tensor in nested.tensors([args, kwargs])):
            return output
        args, kwargs = nested.map_leaves(
            lambda leaf: "cpu" if isinstance(leaf, torch.device) else leaf, (args, kwargs or {})
        )
        return func(*args, **kwargs or {})


def storage_id(tensor: Tensor) -> int:
    """Identify the storage that a tensor shares with its views. A meta tensor has no address."""
    return tensor.untyped_storage()._cdata


def is_linear(layer: nn.Module) -> bool:
    return hasattr(layer, "in_features") and not hasattr(layer, "base_layer")


def meta_linear(layer: nn.Module, x: Tensor, *_: object) -> Tensor:
    """Stand in for a linear, so that the format in which its weight is stored does not matter."""
    weight = torch.empty(width_of(layer, 0), width_of(layer, 1), dtype=x.dtype, device=META)
    return nn.functional.linear(x, weight)


def passing_over_reads(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Run a layer. If it reads values, as one that routes tokens to experts does, pass over it.

    It is then taken to treat each token alone and to keep its shape, which only a proof can show.
    """
    try:
        return forward(*args, **kwargs)
    except ReadsValues:
        if len(given := nested.tensors([args, kwargs])) != 1:
            raise
        return given[0].clone()


def _on_meta(weights_dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=weights_dtype, device=META)
    return tensor if tensor.is_meta else tensor.to(META)


def _reads_values(name: str, given: list[Tensor], arguments: object) -> bool:
    if name == "index":
        return any(tensor.dtype == torch.bool and tensor.is_meta for tensor in given[1:])
    if name in ("to", "_to_copy"):
        return given[0].is_meta and torch.device("cpu") in nested.leaves(
            nested.tree_spec(arguments)
        )
    return name in _READS and any(tensor.is_meta for tensor in given)


def _indices(index: Tensor | None) -> Sequence[Tensor | None]:
    is_mask = index is not None and index.dtype == torch.bool
    return index.nonzero(as_tuple=True) if index is not None and is_mask else [index]


class OnMeta(TorchDispatchMode):
    """Runs each operator that meets a weight or a meta tensor on the meta device, for one call.

    A subclass watches those operators through `observe`.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._results: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}
        self._overrides = Overrides()

    def __enter__(self) -> "OnMeta":
        # HunyuanVideo 1.5 moves a layer to its input's device, where that would lose its weights.
        self._overrides.set(nn.Module, "_apply", lambda layer, *_, **__: layer)
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._overrides.undo()
        super().__exit__(*exception)

    def observe(
        self, func: OpOverload, args: Sequence[Any], kwargs: Inputs, output: object, is_new: bool
    ) -> None:
        """See an operator that has run. `is_new` tells whether `output` has its own storage."""

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Inputs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name, given = func.overloadpacket.__name__, nested.tensors([args, kwargs])
        reads_weight = not func.is_view and any(isinstance(t, nn.Parameter) for t in given)
        if not (reads_weight or any(tensor.is_meta for tensor in given)):
            return func(*args, **kwargs)
        if _reads_values(name, given, [args, kwargs]):
            raise ReadsValues(f"it reads the values of a tensor, in {name}")
        if name == "index":  # The meta device cannot count what a mask selects.
            args = (args[0], [index for given_index in args[1] for index in _indices(given_index)])
        if name == "repeat_interleave" and len(given) == 2 and not given[1].is_meta:
            dim = args[2] if len(args) > 2 else kwargs.get("dim")
            length = given[0].numel() if dim is None else given[0].shape[dim]
            kwargs = kwargs | {"output_size": int(given[1].expand(length).sum())}
        if not func.is_view:  # A view must be of the very tensor that was given.
            # A mapped weight has the file's dtype, so it takes that of the other arguments.
            activations = (t for t in given if not isinstance(t, nn.Parameter))
            dtype = next((t.dtype for t in activations if t.is_floating_point()), self._dtype)
            args, kwargs = nested.map_tensors(partial(_on_meta, dtype), (args, kwargs))
        output: object
        if name == "scaled_dot_product_attention":  # Torch would break it into many operators.
            output, is_new = torch.empty_like(args[0]), True
        elif name == "index_put_":
            output, is_new = args[0], False
        else:
            output, is_new = self._run(func, args, kwargs)
        self.observe(func, args, kwargs, output, is_new)
        return output

    def _run(self, func: OpOverload, args: Sequence[object], kwargs: Inputs) -> tuple[object, bool]:
        """Return the result, and whether it has a storage of its own.

        Meta kernels are slow and blocks repeat, so the layout of each result is remembered.
        """
        given = nested.tensors([args, kwargs])
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in given]
        key = (func, repr(nested.tree_spec([args, kwargs])), *layouts)
        if key in self._results:
            size, stride, dtype = self._results[key]
            return torch.empty_strided(size, stride, dtype=dtype, device=META), True
        output = func(*args, **kwargs)
        storages = set(map(storage_id, given))
        is_new = not storages.issuperset(map(storage_id, nested.tensors(output)))
        if is_new and isinstance(output, Tensor):
            self._results[key] = (output.shape, output.stride(), output.dtype)
        return output, is_new
