"""Counts a model's work by running it on the meta device, where tensors are only shapes.

Each tensor is marked with the splits that would divide it, and an operator passes the marks of its
inputs on to its outputs. So a family needs nothing for the planner but its policy.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import groupby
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
from .work import BlockWork, By, Load, Loads, SelfAttention, TensorSum, Work


def trace(
    network: nn.Module,
    model_plan: ModelPlan,
    forward: Callable[[Inputs], object],
    inputs: Inputs,
    dequantising: Mapping[nn.Module, Load] | None = None,
) -> Work:
    """Count the work of `forward(inputs)`, without reading a weight.

    `model_plan` must split the tokens if the model allows that: see `with_tokens_split`.
    `dequantising` has the work that a layer spends on its weight's format at each use.
    """
    inputs, policy, dequantising = meta_inputs(inputs), model_plan.policy, dequantising or {}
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
            if layer in roles or is_linear(layer) or layer in dequantising:
                inner = partial(meta_linear, layer) if is_linear(layer) else layer.forward
                if layer in dequantising:
                    inner = partial(tracer.run_dequantising, dequantising[layer], inner)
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
        self._role = ""  # This is the running layer's, as in `run_layer`.
        self._is_split_by_heads = self._is_in_block = False
        self._blocks: list[BlockWork] = []  # These have run since the model last did anything else.
        # These hold the running block's work: up to its last possible transfer, and since then.
        self._block: list[Loads | SelfAttention | TensorSum] = []
        self._loads = defaultdict[By, Load](Load)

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
        self._role = role
        output = forward(x, *args)
        self._role = ""
        if role in ("rows", "gathered", "norms"):
            by = self.marks_of(output) & By.TOKENS
            if role != "norms":  # After the collective, every rank has all channels again.
                self.mark(output, by)
            # An all-gather moves half as much as an all-reduce, and a norm next to nothing.
            nbytes = {"rows": output.nbytes, "gathered": output.nbytes // 2}.get(role, 0)
            tensor_sum = TensorSum(nbytes, by | self._sharing(role))
            self.work.sums[tensor_sum] += 1
            self._add_to_block(tensor_sum)
        return output

    def run_dequantising(self, load: Load, forward: Callable[..., Tensor], *args: object) -> Tensor:
        """Tensor parallel divides this work with the weight. A split of the tokens does not."""
        by = (By.HEADS if self._role else By.NONE) | self._sharing(self._role)
        self.work.loads[by] += load
        self._loads[by] += load
        return forward(*args)

    def run_block(self, block: Block, run: BlockForward, arguments: Inputs) -> object:
        """Tokens are split from a stack's first block to its last."""
        self.mark(
            [arguments[name] for name, kind in block.streams.items() if kind is not SIDE], By.TOKENS
        )
        if block.first:
            self.work.gathered_bytes += nested.tensors(block.stream(arguments, IMAGE))[0].nbytes
        self._block.clear()
        self._loads.clear()
        with Overrides() as overrides:
            overrides.set(self, "_is_in_block", True)
            output = run(arguments)
        self._add_to_block()
        self._blocks.append(tuple(self._block))
        if block.last:
            self._end_blocks()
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
            by = self.marks_of(given) | (By.HEADS if self._role else By.NONE)
            self._count(name, given, nested.tensors(output), by | self._sharing(self._role))
            if name == "scaled_dot_product_attention":
                # A side stream stays whole, even after it has attended to split tokens.
                by &= self.marks_of(given[0]) | By.HEADS
            self.mark(output, by)

    def _sharing(self, role: str) -> By:
        return By.SHARED if role == "gathered" or not self._is_in_block else By.NONE

    def _end_blocks(self) -> None:
        if self._blocks:
            counted = ((block, len(list(equal))) for block, equal in groupby(self._blocks))
            self.work.blocks[tuple(counted)] += 1
        self._blocks = []

    def _add_to_block(self, *transfer: SelfAttention | TensorSum) -> None:
        self._block += [tuple(self._loads.items()), *transfer]
        self._loads.clear()

    def _count(self, name: str, given: list[Tensor], made: list[Tensor], by: By) -> None:
        load = Load(operators=1)
        if name in ("linear", "conv2d", "conv3d"):
            load += self._count_product(given[0], given[1], made[0], by)
        elif name == "scaled_dot_product_attention":
            load += self._count_attention(given[0], given[1], by)
        elif "empty" not in name:
            load += Load(memory=sum(tensor.nbytes for tensor in (*given, *made)))
            if name == "group_norm" and By.TOKENS in by:
                self.work.norms += 1
        if By.TOKENS in by and not self._is_in_block:
            self._end_blocks()
        self.work.loads[by] += load
        self._loads[by] += load

    def _count_product(self, x: Tensor, weight: Tensor, output: Tensor, by: By) -> Load:
        flop = 2 * output.numel() * weight[0].numel()
        if weight.shape[2:].numel() == 1:
            return Load(matmul=flop, weights=weight.nbytes)
        if By.TOKENS in by:
            self.work.halos += 1
            self.work.halo_bytes += x.nbytes // x.shape[2]
        return Load(convolution=flop, weights=weight.nbytes)

    def _count_attention(self, query: Tensor, key: Tensor, by: By) -> Load:
        """Both tensors are `[batch, heads, tokens, head size]`."""
        work, flop = self.work, 4 * query.numel() * key.shape[2]
        if self._is_split_by_heads or By.TOKENS in self.marks_of(key) & self.marks_of(query):
            sizes = (query.shape[1], query.shape[-1], query.nbytes, flop)
            layer = SelfAttention(*sizes, is_sharded=By.HEADS in by, is_in_block=self._is_in_block)
            work.attention[layer] += 1
            self._add_to_block(layer)
            return Load()
        if By.TOKENS in self.marks_of(key):
            work.side_attentions += 1
            # The partial results travel in fp32, each head's with its softmax's sum.
            work.side_bytes += 4 * (query.numel() + query.shape[:3].numel())
        return Load(attention=flop)
