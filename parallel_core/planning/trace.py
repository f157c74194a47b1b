"""Counts a model's work by running it on the meta device, where tensors are only shapes.

Each tensor carries what would divide it, and passes that on. So the policy is all that a family
needs for this too.
"""

from collections.abc import Callable, Hashable
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .. import nested
from ..engine.model_plan import ModelPlan
from ..layers.sequence.stack import Block, Run
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Layers, split_layers
from ..nested import Inputs
from ..overrides import Overrides
from .work import By, SelfAttention, Work

_META = torch.device("meta")


def trace(
    network: nn.Module, model_plan: ModelPlan, forward: Callable[[Inputs], Any], inputs: Inputs
) -> Work:
    """`model_plan` is for a plan that splits tokens, if the model has one. No weight is read."""
    # Small tensors stay real, as models read lengths and times from them.
    inputs = nested.map_tensors(
        lambda t: t.to(_META) if t.ndim > 2 else t.to("cpu", copy=True), inputs
    )
    latent = nested.tensors(inputs)[0]
    tracer = _Tracer(latent.dtype)
    layers = (
        split_layers([network], model_plan.policy.shards)
        if model_plan.policy
        else Layers([], [], [], [])
    )
    roles = {layer: role for role, found in layers._asdict().items() for layer in found}
    if model_plan.banding:
        tracer.work.rows, tracer.work.halvings = latent.shape[-2], model_plan.halvings
        tracer.work.paired = len(model_plan.banding.pairs(network))
        tracer.mark(latent, By.TOKENS)
    with Overrides() as overrides:
        for layer in network.modules():
            if layer in roles or _is_linear(layer):
                forward_of = partial(_linear, layer) if _is_linear(layer) else layer.forward
                role = roles.get(layer, "")
                overrides.set(layer, "forward", partial(tracer.layer, role, forward_of))
        for block in model_plan.blocks:
            block.wrap(overrides, tracer.block)
        with torch.inference_mode(), tracer:
            output = forward(inputs)
    if model_plan.banding:
        tracer.work.gathered = nested.tensors(output)[0].nbytes
    return tracer.work


def _is_linear(layer: nn.Module) -> bool:
    return hasattr(layer, "in_features") and not hasattr(layer, "base_layer")


def _linear(layer: Any, x: Tensor, *_: Any) -> Tensor:
    """Whatever its weight is stored as."""
    weight = torch.empty(layer.out_features, layer.in_features, dtype=x.dtype, device=_META)
    return nn.functional.linear(x, weight)


def _shape_of(weights_dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=weights_dtype, device=_META)
    return tensor if tensor.is_meta else tensor.to(_META)


class _Tracer(TorchDispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.work, self._dtype = Work(itemsize=dtype.itemsize), dtype
        self._marks: dict[int, tuple[Any, By]] = {}  # by storage, which it keeps alive
        self._in_layer = By.NONE
        self._results: dict[Hashable, tuple[Any, ...]] = {}

    def mark(self, value: Any, by: By) -> None:
        for storage in (tensor.untyped_storage() for tensor in nested.tensors(value)):
            self._marks[storage._cdata] = (storage, by)

    def by(self, value: Any) -> By:
        keys = (tensor.untyped_storage()._cdata for tensor in nested.tensors(value))
        return reduce(or_, (self._marks[key][1] for key in keys if key in self._marks), By.NONE)

    def layer(self, role: str, forward: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
        self._in_layer = By.HEADS if role else By.NONE
        output = forward(x, *args)
        self._in_layer = By.NONE
        if role in ("rows", "gathered"):
            by = self.by(output) & By.TOKENS
            self.mark(output, by)
            self.work.summed[by] += output.nbytes // (1 if role == "rows" else 2)
        self.work.sums += role in ("rows", "gathered", "norms")
        return output

    def block(self, block: Block, run: Run, arguments: Inputs) -> Any:
        self.mark([arguments[name] for name in block.streams], By.TOKENS)
        if block.first:
            self.work.gathered += nested.tensors(block.stream(arguments, IMAGE))[0].nbytes
        output = run(arguments)
        if block.last:
            self.mark(output, By.NONE)
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = nested.tensors([args, kwargs])
        reads_weight = not func.is_view and any(isinstance(t, nn.Parameter) for t in given)
        if not (reads_weight or any(tensor.is_meta for tensor in given)):
            return func(*args, **kwargs or {})
        # A view of the file has the file's dtype, so a weight takes that of what it meets.
        met = (t.dtype for t in given if t.is_floating_point() and not isinstance(t, nn.Parameter))
        kwargs = kwargs or {}
        if not func.is_view:  # which must be of the very tensor that it was given
            shape_of = partial(_shape_of, next(met, self._dtype))
            args, kwargs = nested.map_tensors(shape_of, (args, kwargs))
        name, given = func.overloadpacket.__name__, nested.tensors([args, kwargs])
        if name == "scaled_dot_product_attention":  # torch would work it out in steps
            output, is_new = torch.empty_like(args[0]), True
        else:
            output, is_new = self._run(func, args, kwargs, given)
        if is_new or func._schema.is_mutable:
            by = self.by(given) | self._in_layer
            self.mark(output, by)
            self._count(name, given, nested.tensors(output), by)
        return output

    def _run(self, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> tuple[Any, bool]:
        """The result, and whether it is no view. Meta kernels are slow, and blocks repeat."""
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in given]
        key = (func, repr(nested.tree_spec([args, kwargs])), *layouts)
        if key in self._results:
            size, stride, dtype = self._results[key]
            return torch.empty_strided(size, stride, dtype=dtype, device=_META), True
        output = func(*args, **kwargs)
        storages = {tensor.untyped_storage()._cdata for tensor in given}
        is_new = any(t.untyped_storage()._cdata not in storages for t in nested.tensors(output))
        if is_new and isinstance(output, Tensor):
            self._results[key] = (output.shape, output.stride(), output.dtype)
        return output, is_new

    def _count(self, name: str, given: list[Tensor], made: list[Tensor], by: By) -> None:
        work, load = self.work, self.work.loads[by]
        work.operators += 1
        if name in ("linear", "conv2d", "conv3d"):
            weight = given[1]
            flop = 2 * made[0].numel() * weight[0].numel()
            if weight.shape[2:].numel() > 1:
                load.convolution += flop
                work.halos += By.TOKENS in by
                work.halo_bytes += given[0].nbytes // given[0].shape[2] * (By.TOKENS in by)
            else:
                load.matmul += flop
            load.weights += weight.nbytes
        elif name == "scaled_dot_product_attention":
            query, key = given[:2]
            flop = 4 * query.numel() * key.shape[2]
            if By.TOKENS in self.by(key):
                work.attention[SelfAttention(query.shape[1], query.nbytes, flop)] += 1
            else:
                load.attention += flop
        elif "empty" not in name:
            load.memory += sum(tensor.nbytes for tensor in (*given, *made))
            work.norms += name == "group_norm" and By.TOKENS in by
