"""Counts a model's work by running it on the meta device, where tensors are only shapes.

Each tensor is marked with the splits that would divide it, and an operator passes the marks of its
inputs on to its outputs. So a family needs nothing for the planner but its policy.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .. import nested
from ..engine.model_plan import ModelPlan
from ..layers.sequence.stack import Block, BlockForward
from ..layers.sequence.tokens import IMAGE, SIDE
from ..layers.tensor.sharding import split_layers, width_of
from ..nested import Inputs
from ..overrides import Overrides
from .guessed_values import GuessedValues
from .work import By, SelfAttention, Work

_META = torch.device("meta")


def trace(
    network: nn.Module, model_plan: ModelPlan, forward: Callable[[Inputs], object], inputs: Inputs
) -> Work:
    """Count the work of `forward(inputs)`, without reading a weight.

    `model_plan` must split the tokens if the model allows that: see `with_tokens_split`.
    """
    # Small tensors stay real, because models read lengths and times from them.
    inputs = nested.map_tensors(
        lambda t: t.to(_META) if t.ndim > 2 else t.to("cpu", copy=True), inputs
    )
    latent = nested.tensors(inputs)[0]
    tracer = _Tracer(latent.dtype)
    layers = split_layers([network], model_plan.policy.shards if model_plan.policy else ())
    roles = {
        layer: role
        for role, found in layers._asdict().items()
        for layer in found
        if not isinstance(layer, nn.Identity)  # It stands where a model may have a norm.
    }
    if model_plan.banding:
        tracer.work.rows, tracer.work.halvings = latent.shape[-2], model_plan.halvings
        tracer.work.paired_halos = len(model_plan.banding.pairs(network))
        tracer.mark(latent, By.TOKENS)
    with Overrides() as overrides:
        for layer in network.modules():
            if layer in roles or _is_linear(layer):
                inner = partial(_linear, layer) if _is_linear(layer) else layer.forward
                role = roles.get(layer, "")
                overrides.set(layer, "forward", partial(tracer.run_layer, role, inner))
        for block in model_plan.blocks:
            block.wrap(overrides, tracer.run_block)
        reads_values = model_plan.policy and model_plan.policy.replays_stack_only
        with torch.inference_mode(), tracer, GuessedValues() if reads_values else nullcontext():
            output = forward(inputs)
    if model_plan.banding:
        tracer.work.gathered_bytes = nested.tensors(output)[0].nbytes
    return tracer.work


def _is_linear(layer: nn.Module) -> bool:
    return hasattr(layer, "in_features") and not hasattr(layer, "base_layer")


def _linear(layer: nn.Module, x: Tensor, *_: object) -> Tensor:
    """Stand in for a linear, so that the format in which its weight is stored does not matter."""
    weight = torch.empty(width_of(layer, 0), width_of(layer, 1), dtype=x.dtype, device=_META)
    return nn.functional.linear(x, weight)


def _on_meta(weights_dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=weights_dtype, device=_META)
    return tensor if tensor.is_meta else tensor.to(_META)


class _Tracer(TorchDispatchMode):
    """Sees every operator of one call, runs it on the meta device, and adds it to `work`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.work, self._dtype = Work(itemsize=dtype.itemsize), dtype
        # Marks belong to storages, so that views have them too. Each storage is kept alive here,
        # or else a new one could take its address.
        self._marks: dict[int, tuple[torch.UntypedStorage, By]] = {}
        self._layer_mark = By.NONE
        self._results: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def mark(self, value: object, by: By) -> None:
        for storage in (tensor.untyped_storage() for tensor in nested.tensors(value)):
            self._marks[storage._cdata] = (storage, by)

    def marks_of(self, value: object) -> By:
        keys = (tensor.untyped_storage()._cdata for tensor in nested.tensors(value))
        return reduce(or_, (self._marks[key][1] for key in keys if key in self._marks), By.NONE)

    def run_layer(
        self, role: str, forward: Callable[..., Tensor], x: Tensor, *args: object
    ) -> Tensor:
        """`role` is the layer's field in `Layers`, or empty if tensor parallel leaves it whole."""
        self._layer_mark = By.HEADS if role else By.NONE
        output = forward(x, *args)
        self._layer_mark = By.NONE
        if role in ("rows", "gathered"):
            # After the collective, every rank has all channels again.
            by = self.marks_of(output) & By.TOKENS
            self.mark(output, by)
            # An all-gather moves half as much as an all-reduce.
            self.work.reduced_bytes[by] += output.nbytes if role == "rows" else output.nbytes // 2
        if role in ("rows", "gathered", "norms"):
            self.work.tp_collectives += 1
        return output

    def run_block(self, block: Block, run: BlockForward, arguments: Inputs) -> object:
        """Tokens are split from a stack's first block to its last."""
        self.mark(
            [arguments[name] for name, kind in block.streams.items() if kind is not SIDE], By.TOKENS
        )
        if block.first:
            self.work.gathered_bytes += nested.tensors(block.stream(arguments, IMAGE))[0].nbytes
        output = run(arguments)
        if block.last:
            self.mark(output, By.NONE)
        return output

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Inputs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        given = nested.tensors([args, kwargs])
        reads_weight = not func.is_view and any(isinstance(t, nn.Parameter) for t in given)
        if not (reads_weight or any(tensor.is_meta for tensor in given)):
            return func(*args, **kwargs)
        if not func.is_view:  # A view must be of the very tensor that was given.
            # A mapped weight has the file's dtype, so it takes that of the other arguments.
            activations = (t for t in given if not isinstance(t, nn.Parameter))
            dtype = next((t.dtype for t in activations if t.is_floating_point()), self._dtype)
            args, kwargs = nested.map_tensors(partial(_on_meta, dtype), (args, kwargs))
        name, given = func.overloadpacket.__name__, nested.tensors([args, kwargs])
        output: object
        if name == "scaled_dot_product_attention":  # Torch would break it into many operators.
            output, is_new = torch.empty_like(args[0]), True
        else:
            output, is_new = self._run(func, args, kwargs, given)
        if is_new or func._schema.is_mutable:
            by = self.marks_of(given) | self._layer_mark
            self._count(name, given, nested.tensors(output), by)
            if name == "scaled_dot_product_attention":
                # A side stream stays whole, even after it has attended to split tokens.
                by &= self.marks_of(given[0]) | By.HEADS
            self.mark(output, by)
        return output

    def _run(
        self, func: OpOverload, args: Sequence[object], kwargs: Inputs, given: list[Tensor]
    ) -> tuple[object, bool]:
        """Return the result, and whether it has a storage of its own.

        Meta kernels are slow and blocks repeat, so the layout of each result is remembered.
        """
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
            x, weight = given[:2]
            flop = 2 * made[0].numel() * weight[0].numel()
            load.weights += weight.nbytes
            if weight.shape[2:].numel() == 1:
                load.matmul += flop
            else:
                load.convolution += flop
                if By.TOKENS in by:
                    work.halos += 1
                    work.halo_bytes += x.nbytes // x.shape[2]
        elif name == "scaled_dot_product_attention":
            query, key = given[:2]  # Both are [batch, heads, tokens, head size].
            flop = 4 * query.numel() * key.shape[2]
            if By.TOKENS in self.marks_of(key) & self.marks_of(query):
                layer = SelfAttention(query.shape[1], query.shape[-1], query.nbytes, flop)
                work.attention[layer] += 1
            else:
                load.attention += flop
                if By.TOKENS in self.marks_of(key):
                    work.side_attentions += 1
                    # The partial results travel in fp32, each head's with its softmax's sum.
                    work.side_bytes += 4 * (query.numel() + query.shape[:3].numel())
        elif "empty" not in name:
            load.memory += sum(tensor.nbytes for tensor in (*given, *made))
            if name == "group_norm" and By.TOKENS in by:
                work.norms += 1
