"""Counts a model's work by running it on the meta device, where tensors are only shapes.

Each tensor is marked with the splits that would divide it, and an operator passes the marks of its
inputs on to its outputs. So a family needs nothing for the planner but its policy.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from .. import nested
from ..engine.model_plan import ModelPlan
from ..layers.sequence.stack import Block, BlockForward
from ..layers.sequence.tokens import IMAGE, SIDE
from ..layers.tensor.sharding import split_layers
from ..nested import Inputs
from ..overrides import Overrides
from ..policies.policy import Policy, block_lists
from .guessed_values import GuessedValues
from .meta import (
    OnMeta,
    RealIndices,
    is_linear,
    meta_inputs,
    meta_linear,
    passing_over_reads,
    storage_id,
)
from .work import By, SelfAttention, Work


def trace(
    network: nn.Module, model_plan: ModelPlan, forward: Callable[[Inputs], object], inputs: Inputs
) -> Work:
    """Count the work of `forward(inputs)`, without reading a weight.

    `model_plan` must split the tokens if the model allows that: see `with_tokens_split`.
    """
    inputs, policy = meta_inputs(inputs), model_plan.policy
    latent = nested.tensors(inputs)[0]
    tracer = _Tracer(latent.dtype)
    layers = split_layers([network], policy.shards if policy else ())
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
            if layer in roles or is_linear(layer):
                inner = partial(meta_linear, layer) if is_linear(layer) else layer.forward
                role = roles.get(layer, "")
                overrides.set(layer, "forward", partial(tracer.run_layer, role, inner))
        for block in model_plan.blocks:
            block.wrap(overrides, tracer.run_block)
        values: AbstractContextManager[object] = nullcontext()
        if policy and policy.is_inferred:
            _watch_inferred(network, policy, tracer, overrides)
            values = RealIndices()
        elif policy and policy.replays_stack_only:
            values = GuessedValues()
        with torch.inference_mode(), tracer, values:
            output = forward(inputs)
    if model_plan.banding:
        tracer.work.gathered_bytes = nested.tensors(output)[0].nbytes
    return tracer.work


def _watch_inferred(
    network: nn.Module, policy: Policy, tracer: "_Tracer", overrides: Overrides
) -> None:
    """Pass over the layers that inference has passed over, and find attention that splits alone."""
    for _, members in block_lists(network):
        for block in members.children():
            for layer in block.modules():
                if layer is not block and any(True for _ in layer.children()):
                    overrides.set(layer, "forward", partial(passing_over_reads, layer.forward))
    if policy.attention_alone:
        tracer.work.splits_attention_alone = True
        for layer in policy.attention_alone.layers_of(network):
            overrides.set(layer, "forward", partial(tracer.run_split_by_heads, layer.forward))


class _Tracer(OnMeta):
    """Sees every operator of one call, runs it on the meta device, and adds it to `work`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.work = Work(itemsize=dtype.itemsize)
        # Marks belong to storages, so that views have them too. Each storage is kept alive here,
        # or else a new one could take its address.
        self._marks: dict[int, tuple[torch.UntypedStorage, By]] = {}
        self._layer_mark = By.NONE
        self._is_split_by_heads = False

    def mark(self, value: object, by: By) -> None:
        for tensor in nested.tensors(value):
            self._marks[storage_id(tensor)] = (tensor.untyped_storage(), by)

    def marks_of(self, value: object) -> By:
        keys = map(storage_id, nested.tensors(value))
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

    def run_split_by_heads(
        self, forward: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        with Overrides() as overrides:
            overrides.set(self, "_is_split_by_heads", True)
            return forward(*args, **kwargs)

    def observe(
        self, func: OpOverload, args: Sequence[Any], kwargs: Inputs, output: object, is_new: bool
    ) -> None:
        name, given = func.overloadpacket.__name__, nested.tensors([args, kwargs])
        if is_new or func._schema.is_mutable:
            by = self.marks_of(given) | self._layer_mark
            self._count(name, given, nested.tensors(output), by)
            if name == "scaled_dot_product_attention":
                # A side stream stays whole, even after it has attended to split tokens.
                by &= self.marks_of(given[0]) | By.HEADS
            self.mark(output, by)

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
            if self._is_split_by_heads or By.TOKENS in self.marks_of(key) & self.marks_of(query):
                sizes = (query.shape[1], query.shape[-1], query.nbytes, flop)
                layer = SelfAttention(*sizes, is_sharded=By.HEADS in by)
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
