"""Tensor-parallel layers to build a model from, with gradients. After Megatron-LM. Exact.

These are public building blocks, and the pack itself uses none of them. To see how the nodes,
`parallelize` and `shard` split an existing model, read `sharding.py`.

Each layer takes a `torch.distributed` process group, the default one if none is given. Channels
are shared out as evenly as they go.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ...comm.group import Group
from ...plan import split
from .shard_spec import ShardSpec

Layer = TypeVar("Layer", bound=nn.Module)
_Step = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    """Runs one step in the forward pass, and its adjoint in the backward pass.

    torch's differentiable all-reduce does not serve, as it sums the gradients too. Here every rank
    holds the same loss, so they would come out too large by the number of ranks.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, forward: _Step, backward: _Step) -> Tensor:
        context.backward_step = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.backward_step(gradient), None, None


class _Channels:
    """One axis of a layer, divided among the ranks in `units`.

    `replicated`, `summed`, `gathered` and `scattered` are Megatron's four mappings into and out of
    the split region, each with its gradient.
    """

    def __init__(self, group: Group, channels: int, units: int, dim: int) -> None:
        self._group, self._dim = group, dim
        spans = split(units, group.size)
        self._span, self._units, self._channels = spans[group.rank], units, channels
        self.sizes = [len(span) * channels // max(units, 1) for span in spans]
        self.own = self.sizes[group.rank]

    def shard(self, weight: Tensor, dim: int) -> nn.Parameter:
        spec = ShardSpec.of_segments(dim, [self._channels], self._span, self._units)
        return nn.Parameter(spec.take(weight.detach()), weight.requires_grad)

    def replicated(self, x: Tensor) -> Tensor:
        return _Paired.apply(x, lambda same: same.view_as(same), self._sum)

    def summed(self, x: Tensor) -> Tensor:
        return _Paired.apply(x, self._sum, lambda same: same)

    def gathered(self, x: Tensor) -> Tensor:
        return _Paired.apply(x, self._join, self._slice)

    def scattered(self, x: Tensor, already: bool) -> Tensor:
        expected = self.own if already else self._channels
        if x.shape[self._dim] != expected:
            raise ValueError(
                f"The input has {x.shape[self._dim]} channels, not {expected}. "
                f"With parallel_input=True pass this rank's {self.own}, else all {self._channels}."
            )
        return x if already else _Paired.apply(x, self._slice, self._join)

    def _sum(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(x.clone(memory_format=torch.contiguous_format))

    def _join(self, x: Tensor) -> Tensor:
        return self._group.gather(x, self._dim, self.sizes)

    def _slice(self, x: Tensor) -> Tensor:
        return x.narrow(self._dim, sum(self.sizes[: self._group.rank]), self.own).clone()


def _broadcast_weights(layer: Layer, group: Group) -> Layer:
    """Give every rank the first rank's random weights, so that their seeds do not matter."""
    for weight in layer.parameters():
        if not weight.is_meta:
            staged = weight.detach().to(group.device)
            group.broadcast(staged)
            weight.data.copy_(staged)
    return layer


def _copy(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)


class ColumnParallelLinear(nn.Module):
    """A linear layer whose ranks each compute some of the outputs, from the whole input.

    It returns this rank's outputs, or with `gather_output` all of them. Made from sizes, it is
    initialised as `nn.Linear` is.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.gather_output = gather_output
        ranks = Group.of(group)
        self._outputs = _Channels(ranks, out_features, out_features, dim=-1)
        self._adopt(
            _broadcast_weights(nn.Linear(in_features, out_features, bias, device, dtype), ranks)
        )

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        gather_output: bool = False,
        group: "dist.ProcessGroup | None" = None,
    ) -> "ColumnParallelLinear":
        """Return this rank's shard of `linear`, which must be the same on all ranks."""
        sizes = linear.in_features, linear.out_features
        layer = cls(*sizes, gather_output=gather_output, group=group, device="meta")
        layer._adopt(linear)
        return layer

    def _adopt(self, linear: nn.Linear) -> None:
        self.weight = self._outputs.shard(linear.weight, 0)
        self.bias = None if linear.bias is None else self._outputs.shard(linear.bias, 0)

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(self._outputs.replicated(x), self.weight, self.bias)
        return self._outputs.gathered(y) if self.gather_output else y


class RowParallelLinear(nn.Module):
    """A linear layer whose ranks each read some of the inputs. Every rank returns the sum.

    With `parallel_input` it takes only this rank's inputs, as a column layer gives them.
    Otherwise it takes all, and picks its own.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        parallel_input: bool = True,
        group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.parallel_input = parallel_input
        ranks = Group.of(group)
        self._inputs = _Channels(ranks, in_features, in_features, dim=-1)
        self._adopt(
            _broadcast_weights(nn.Linear(in_features, out_features, bias, device, dtype), ranks)
        )

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        parallel_input: bool = True,
        group: "dist.ProcessGroup | None" = None,
    ) -> "RowParallelLinear":
        """Return this rank's shard of `linear`, which must be the same on all ranks."""
        sizes = linear.in_features, linear.out_features
        layer = cls(*sizes, parallel_input=parallel_input, group=group, device="meta")
        layer._adopt(linear)
        return layer

    def _adopt(self, linear: nn.Linear) -> None:
        self.weight, self.bias = self._inputs.shard(linear.weight, 1), _copy(linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self._inputs.summed(
            F.linear(self._inputs.scattered(x, self.parallel_input), self.weight)
        )
        return y if self.bias is None else y + self.bias


class InputParallelConv2d(nn.Module):
    """This rank's shard of `conv`, split by input channel. Every rank returns the whole output.

    A grouped convolution splits by group. With fewer channels or groups than ranks it stays
    whole, and then takes the whole input whatever `parallel_input` says.
    """

    def __init__(
        self,
        conv: nn.Conv2d,
        *,
        parallel_input: bool = False,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        ranks, self._grouped = Group.of(group), conv.groups > 1
        units = conv.groups if self._grouped else conv.in_channels
        if units < ranks.size:
            ranks = Group()
        self.parallel_input = parallel_input
        self._inputs = _Channels(ranks, conv.in_channels, units, dim=-3)
        self._outputs = _Channels(ranks, conv.out_channels, conv.groups, dim=-3)
        geometry: Any = {
            name: getattr(conv, name)
            for name in ("kernel_size", "stride", "padding", "dilation", "padding_mode")
        }
        self.conv = nn.Conv2d(
            self._inputs.own,
            self._outputs.own if self._grouped else conv.out_channels,
            groups=self._inputs.own * conv.groups // conv.in_channels if self._grouped else 1,
            bias=False,
            device="meta",
            **geometry,
        )
        weight, self.bias = conv.weight, _copy(conv.bias)
        self.conv.weight = (
            self._outputs.shard(weight, 0) if self._grouped else self._inputs.shard(weight, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        part = self.conv(self._inputs.scattered(x, self.parallel_input))
        y = self._outputs.gathered(part) if self._grouped else self._inputs.summed(part)
        return y if self.bias is None else y + self.bias[:, None, None]
