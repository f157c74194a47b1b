"""Tensor parallelism for existing modules, after Megatron-LM (Shoeybi et al., 2019). Exact.

A module keeps its class and its forward. It gets narrower weights, smaller head counts, and an
all-reduce after each layer whose inputs are split. A policy's `Shard` rules name the layers, and
`Sharding` turns those rules into a `ShardSpec` for each weight.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ... import nested
from ...comm.group import Group
from ...overrides import Overrides
from ...plan import Parts, ratios_of, split
from .shard_spec import ShardSpec

Output = TypeVar("Output")
AllReduce = Callable[[Tensor], Tensor]
Segments = int | Sequence[int]  # This is a number of equal segments, or their sizes.

# One of these attributes holds a layer's size along its weight's dimensions 0 and 1.
_SIZES = (("out_features", "out_channels", "num_channels"), ("in_features", "in_channels"))
# A layer has this attribute if its weight's format takes its inputs in groups of so many channels,
# as ConvRot's rotation and NVFP4's scales do. A shard of its inputs then holds whole groups.
INPUT_GROUP = "distri_input_group"
# Some quantised linears multiply each input channel by an entry of this parameter first.
_INPUT_SCALES = "pre_quant_scale"


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Says how every module of some class splits. Names are paths within that module.

    A name that ends in `?` may be absent. Any other that matches nothing is an error.

    Attributes:
        of: The class's name, or several.
        units: The attribute that counts what must stay whole: heads, or norm groups. Each rank's
            copy of it is lowered. Without it the module is an MLP and splits by hidden channel;
            a column twice as wide as the row's input is then taken as value and gate.
        columns: Linears, convolutions and GroupNorms that split by output channel.
        rows: Linears and convolutions that split by input channel, and are summed over the ranks.
        segments: For fused layers: the number of equal segments, or a function of the module that
            gives that number or the sizes.
        counts: More attributes that shrink with the shard.
        norms: RMS or layer norms of the columns' output. Those that span heads share their sums.
        gathered: Linears that split by output and are joined at once, as for modulation.
        narrowed: For a forward that takes its inner width from its first argument: the column
            that reads this argument. Only that column gets to see all of it.
        obstacle: Given the module, names what keeps it from splitting, or returns None.
        by_head: Arguments of the module's forward that differ by head, such as some RoPE tables.
            Each has a function that, given the argument, returns the axis of its heads.
    """

    of: str | tuple[str, ...]
    units: str | None = None
    columns: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    segments: Mapping[str, int | Callable[[Any], Segments]] = field(default_factory=dict)
    counts: tuple[str, ...] = ()
    norms: tuple[str, ...] = ()
    gathered: tuple[str, ...] = ()
    narrowed: str | None = None
    obstacle: Callable[[Any], str | None] = lambda _: None
    by_head: Mapping[str, Callable[[Any], int]] = field(default_factory=dict)


class Sharding:
    """What some rules do to one rank's copy of a model.

    Making one changes nothing and reads no weight, so the host also makes one to check a plan. On a
    rank, `install` wraps the layers, and whoever owns the weights cuts them as `specs` says.

    Attributes:
        specs: This rank's shard of each weight that is split, by its module and parameter name.
    """

    def __init__(self, model: nn.Module, rules: Sequence[Shard], rank: int, parts: Parts) -> None:
        self.specs: dict[tuple[nn.Module, str], ShardSpec] = {}
        self._rank, self._ratios = rank, ratios_of(parts)
        self._attributes: list[tuple[nn.Module, str, int]] = []
        # Each wrapper takes (group, the original forward, *args, **kwargs).
        self._wrappers: list[tuple[nn.Module, Callable[..., object]]] = []
        self._rows: list[tuple[nn.Module, bool]] = []  # Each comes with whether the rank is spare.
        for rule in rules:
            for path, module in _matches(model, rule):
                try:
                    self._add(rule, module)
                except _Unsplittable as reason:
                    raise ValueError(
                        f"Tensor parallel cannot split {path or 'the root'} of "
                        f"{type(model).__name__}: {reason}. Use another split for this model."
                    ) from None

    @property
    def wrapped_layers(self) -> list[nn.Module]:
        """The layers whose weight gives a wrong result without the wrapper from `install`."""
        return [layer for layer, _ in (*self._rows, *self._wrappers) if hasattr(layer, "weight")]

    def install(self, group: Group, overrides: Overrides, sum_row: AllReduce | None = None) -> None:
        """Lower the head counts and widths, and add the collectives. This cuts no weight.

        `sum_row` takes the place of the group's all-reduce for the rows.
        """
        for row, is_spare in self._rows:
            summed = partial(_summed, is_spare, sum_row or group.all_reduce, row.forward)
            overrides.set(row, "forward", summed)
        for owner, name, value in self._attributes:
            overrides.set(owner, name, value)
        for layer, wrapper in self._wrappers:
            overrides.set(layer, "forward", partial(wrapper, group, layer.forward))

    def cut_weights(self) -> None:
        """Replace each weight by its shard. This cannot be undone."""
        for owner, name in self.specs:
            if type(weight := getattr(owner, name)) is not nn.Parameter:
                raise ValueError(
                    f"Tensor parallel cannot split weights of type {type(weight).__name__}. "
                    "Load the model unquantised, or use another split."
                )
        for (owner, name), spec in self.specs.items():
            weight = getattr(owner, name)
            setattr(owner, name, nn.Parameter(spec.take(weight.detach()), weight.requires_grad))

    def _add(self, rule: Shard, module: nn.Module) -> None:
        if obstacle := rule.obstacle(module):
            raise _Unsplittable(obstacle)
        for layer in _find(module, rule.gathered).values():
            self._add_gathered(layer)
        columns, rows = _find(module, rule.columns), _find(module, rule.rows)
        if not columns and not rows:
            return
        hidden = 0 if rule.units else width_of(next(iter(rows.values())), 1)
        counted = [rule.units] if rule.units else []
        units = (
            next(iter(_find(module, counted).values())) if counted else self._count_units(hidden)
        )
        layers = [(dim, *entry) for dim, of in enumerate((columns, rows)) for entry in of.items()]
        segments = {}
        for dim, name, layer in layers:
            width = width_of(layer, dim)
            given = rule.segments.get(name, width // hidden if hidden else 1)
            sizes = given if isinstance(given, int) else given(module)
            sizes = [width // sizes] * sizes if isinstance(sizes, int) else sizes
            if sum(sizes) != width or any(size % units for size in sizes):
                raise _Unsplittable(f"{name}, of width {width}, is not {units} equal parts")
            segments[name] = sizes

        together = _units_kept_together(units, [(rows[name], segments[name]) for name in rows])
        span = split(units // together, self._ratios)[self._rank]
        # With fewer heads than ranks, a spare rank repeats the first and adds zeros to each sum.
        is_spare, own = (
            not span,
            range(span.start * together, span.stop * together) or range(together),
        )
        for dim, name, layer in layers:
            self._shard_layer(layer, ShardSpec.of_segments(dim, segments[name], own, units))
        inner = segments[layers[0][1]][0]  # The first column's first segment has all query heads.
        self._rows += [(layer, is_spare) for layer in rows.values()]
        for path, count in _find(module, [*counted, *rule.counts]).items():
            owner, _, name = path.rpartition(".")
            shrunk = count * len(own) // units
            self._attributes.append((module.get_submodule(owner), name, shrunk))
        for norm in _find(module, rule.norms).values():
            self._add_norm(norm, inner // units, own, units, is_spare)
        if rule.by_head:
            signature = nested.signature_of(module)
            self._wrappers.append((module, partial(_with_own_heads, rule, signature, own, units)))
        if rule.narrowed:
            view = _Narrowed(inner * len(own) // units)
            self._wrappers += [(module, view.hide), (columns[rule.narrowed], view.reveal)]

    def _count_units(self, channels: int) -> int:
        """Return the number of units in which `channels` are divided among the ranks.

        A unit is the largest power of two that divides them evenly enough, as kernels prefer those.
        """
        divisors = (2**power for power in range(8, 0, -1) if channels % 2**power == 0)
        fewest = 4 * sum(self._ratios) / min(self._ratios)
        return next((channels // b for b in divisors if channels // b >= fewest), channels)

    def _add_gathered(self, layer: nn.Module) -> None:
        width = width_of(layer, 0)
        units = self._count_units(width)
        if units >= len(self._ratios):
            spans = split(units, self._ratios)
            self._shard_layer(layer, ShardSpec.of_segments(0, [width], spans[self._rank], units))
            sizes = [len(span) * width // units for span in spans]
            self._wrappers.append((layer, partial(_joined, sizes)))

    def _add_norm(
        self, norm: nn.Module, per_head: int, own: range, units: int, is_spare: bool
    ) -> None:
        shape = getattr(norm, "normalized_shape", None) or getattr(norm, "dim", None)
        if shape is None or shape[-1] <= per_head:
            return  # An identity, or a norm of each head, needs no change.
        spec = ShardSpec.of_segments(0, [shape[-1]], own, units)
        self.specs |= {(norm, name): spec for name, _ in norm.named_parameters(recurse=False)}
        _has_wide_epsilon()  # This is cached now, since a call must not read a value.
        self._wrappers.append((norm, partial(_spanning_norm, norm, shape[-1], is_spare)))

    def _shard_layer(self, layer: Any, spec: ShardSpec) -> None:
        leaves = [layer]
        if hasattr(layer, "base_layer"):  # PEFT has wrapped this layer.
            if not hasattr(layer, "lora_A") or len(layer.lora_magnitude_vector):
                raise _Unsplittable("its adapter is no plain LoRA, so fuse that into the weights")
            # B·A splits as the weight does: B by its outputs, or A by its inputs.
            leaves = [layer.base_layer, *(layer.lora_A if spec.dim else layer.lora_B).values()]
            if spec.dim:
                for up in layer.lora_B.values():
                    self._add_bias_once(up)
        for leaf in leaves:
            if getattr(leaf, "groups", 1) != 1:
                raise _Unsplittable("it has a grouped convolution")
            self._attributes.append((leaf, _size_attribute(leaf, spec.dim), spec.length))
            for name in ("weight",) if spec.dim else ("weight", "bias"):
                if getattr(leaf, name, None) is not None:
                    self.specs[leaf, name] = spec
            if spec.dim:
                self._add_bias_once(leaf)
                if getattr(leaf, _INPUT_SCALES, None) is not None:
                    self.specs[leaf, _INPUT_SCALES] = replace(spec, dim=-1)

    def _add_bias_once(self, layer: Any) -> None:
        """Zero the bias on all ranks but the first, since the ranks' outputs are summed."""
        if layer.bias is not None and self._rank > 0:
            width = len(layer.bias)
            self.specs[layer, "bias"] = ShardSpec(0, (range(width),), width, zeroed=True)


class Layers(NamedTuple):
    """Layers by their role in a `Shard`."""

    columns: list[nn.Module]
    rows: list[nn.Module]
    norms: list[nn.Module]
    gathered: list[nn.Module]


def split_layers(blocks: Iterable[nn.Module], rules: Sequence[Shard]) -> Layers:
    """Find the layers that `rules` name in `blocks`. They do nearly all of the blocks' work."""
    found = Layers([], [], [], [])
    for module in (module for block in blocks for module in block.modules()):
        for rule in rules:
            if type(module).__name__ in (name.rstrip("?") for name in _classes(rule)):
                for role, layers in found._asdict().items():
                    layers += _find(module, [f"{name}?" for name in getattr(rule, role)]).values()
    return found


def _units_kept_together(units: int, rows: Sequence[tuple[nn.Module, Sequence[int]]]) -> int:
    """Return how many units must stay together, so that no shard ends within an `INPUT_GROUP`.

    `rows` are the layers that split by input, each with the sizes of its segments. If no number
    serves, it is 1, and the owner of the weights refuses the cut.
    """
    together = 1
    for layer, sizes in rows:
        group = getattr(layer, INPUT_GROUP, 1)
        together = math.lcm(together, *(group // math.gcd(group, size // units) for size in sizes))
    return 1 if units % together else together


def _classes(rule: Shard) -> Sequence[str]:
    return [rule.of] if isinstance(rule.of, str) else rule.of


class _Unsplittable(Exception):
    """Carries the reason why a module cannot be split, until the module's path can be added."""


def _matches(model: nn.Module, rule: Shard) -> Iterator[tuple[str, nn.Module]]:
    for name in _classes(rule):
        found = [(p, m) for p, m in model.named_modules() if type(m).__name__ == name.rstrip("?")]
        if not found and not name.endswith("?"):
            raise ValueError(
                f"Tensor parallel expects {type(model).__name__} to have a {name}, and it has "
                "none. Use another split for this model."
            )
        yield from found


def _find(module: nn.Module, names: Sequence[str]) -> dict[str, Any]:
    """Look up attributes by dotted path. A path that ends in `?` may be absent."""
    found = {}
    for name in names:
        value: object = module
        for attribute in name.rstrip("?").split("."):
            value = getattr(value, attribute, None)
        if value is not None:
            found[name.rstrip("?")] = value
        elif not name.endswith("?"):
            raise _Unsplittable(f"it has no {name}, which its policy names")
    return found


def _size_attribute(layer: nn.Module, dim: int) -> str:
    for name in _SIZES[dim]:
        if hasattr(layer, name):
            return name
    raise _Unsplittable(f"a {type(layer).__name__} stands where a linear or convolution should")


def width_of(layer: nn.Module, dim: int) -> int:
    """Return the layer's output channels for `dim` 0, and its input channels for `dim` 1."""
    layer = getattr(layer, "base_layer", layer)
    return getattr(layer, _size_attribute(layer, dim))


def _summed(
    is_spare: bool,
    all_reduce: AllReduce,
    forward: Callable[..., Tensor],
    *args: object,
    **kwargs: object,
) -> Tensor:
    part = forward(*args, **kwargs)
    return all_reduce(part.zero_() if is_spare else part)


def _joined(sizes: list[int], group: Group, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    return group.gather(forward(x), -1, sizes)


def _with_own_heads(
    rule: Shard,
    signature: inspect.Signature,
    own: range,
    heads: int,
    _: Group,
    forward: Callable[..., Output],
    *args: object,
    **kwargs: object,
) -> Output:
    """Serve `Shard.by_head`. Along its axis an argument may have several entries for each head."""

    def cut(dim: int, tensor: Tensor) -> Tensor:
        size = tensor.shape[dim] // heads
        if not size:  # All heads share this one entry.
            return tensor
        return tensor.narrow(dim, own.start * size, len(own) * size).contiguous()

    arguments = nested.name_arguments(signature, args, kwargs)
    for name, axis_of in rule.by_head.items():
        if (value := arguments.get(name)) is not None:
            arguments[name] = nested.map_tensors(partial(cut, axis_of(value)), value)
    return nested.call_named(forward, len(args), arguments)


def _spanning_norm(
    norm: Any, width: int, is_spare: bool, group: Group, _: object, x: Tensor
) -> Tensor:
    """Normalise over the last axis of all ranks together. One or two sums per token travel."""
    wide = torch.promote_types(x.dtype, torch.float32)
    centred = isinstance(norm, nn.LayerNorm)
    sums = [torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide).square()]
    if centred:
        sums.append(x.sum(-1, keepdim=True, dtype=wide))
    moments = group.all_reduce(torch.stack(sums) * (0 if is_spare else 1 / width))
    variance = (moments[0] - moments[1].square()).clamp_(min=0) if centred else moments[0]
    epsilon = norm.eps
    if epsilon is None:
        epsilon = torch.finfo(wide if _has_wide_epsilon() else x.dtype).eps
    scale = (variance + epsilon).rsqrt_()
    y = torch.mul(x - moments[1] if centred else x, scale, out=torch.empty_like(x))
    if norm.weight is not None:
        y *= norm.weight.to(x.dtype)
    if getattr(norm, "bias", None) is not None:
        y += norm.bias.to(x.dtype)
    return y


@cache
def _has_wide_epsilon() -> bool:
    """Tell whether this release of torch gives an RMS norm of 16-bit values fp32's epsilon."""
    small = torch.full((1,), 2.0**-8, dtype=torch.bfloat16, device="cpu")
    return bool(torch.nn.functional.rms_norm(small, (1,)) > 0.5)


class _Narrowed:
    """Serves `Shard.narrowed`: a module sees its argument at this rank's width, a column all of it.

    It holds the whole argument only from the module's call until that column's.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._whole: list[Tensor] = []

    def hide(
        self, _: Group, forward: Callable[..., Output], x: Tensor, *args: object, **kwargs: object
    ) -> Output:
        self._whole[:] = [x]
        return forward(x[..., : self._width], *args, **kwargs)

    def reveal(self, _: Group, forward: Callable[..., Output], narrow: Tensor) -> Output:
        return forward(self._whole.pop())
