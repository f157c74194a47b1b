"""The vocabulary for a transformer's stack of blocks: which arguments hold or follow tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ... import nested
from ...nested import Inputs
from ...overrides import Overrides
from ..attention import Seam, comfy_seam
from .by_frame import ByFrame
from .follow import Follow
from .tokens import IMAGE, JOINT, SIDE, TEXT, Kind, RangeMask

# A block returns its one stream, or a tuple of its streams. A text stream that has ended is None.
BlockOutput = Tensor | tuple[Tensor | None, ...]


@dataclass(frozen=True, kw_only=True)
class Stack:
    """Blocks that run one after another on the same tokens.

    Attributes:
        blocks: For each list of blocks, in the order in which they run: the arguments that carry
            tokens from block to block, in the order in which a block returns them. An argument
            that has no name goes by its position, and the items of a tuple as `x.0` and `x.1`.
        token_axes: The consecutive axes that hold the image's tokens. A stream that has only its
            channels beside them has no batch. Of several, a rank's part fills the first, and the
            others have length one: `[B, T, H, W, D]` becomes `[B, tokens, 1, 1, D]`.
        follow: Arguments that are indexed by token, each with how to cut it.
        whole: Arguments that every rank takes as they are. That includes masks which reach the
            kernel untouched. Any argument that is in none of these lists is refused.
        key_masks: Arguments `[B, ..., tokens]` that a block builds its mask from.
        range_masks: Arguments that hold a mask for each range of queries, each with how to read
            those. They are in `follow` too, which must make the block attend once, unmasked.
        attention: The part of a block in which every attention is self-attention, or several.
            A block may lack one whose name ends in `?`.
        side_attention: The parts of a block in which a side stream attends to the image.
        seam: How the kernel of that attention is reached.
        has_image_attention: Whether a block that has text may also attend to the image alone.
            Such an attention is recognised by its length, since a joint one is always longer.
        text_first: Given the model, whether the text comes first in a joint sequence.
        gathers_after: The indices of the blocks, other than the last, whose result the model needs
            whole. The tokens are gathered after each, and cut again.
        gathers_text: Whether the model needs the whole text too, wherever the image is gathered.
        head: The last layer of the output head, if the model goes on token by token up to there.
            Its result, `[B, tokens, channels]`, is then gathered, and not the far wider stream.
        keeps_tokens: Whether nothing is gathered, as in a ControlNet, whose forward goes on token
            by token. Its result then has only the rank's tokens.
        shares_input: Given the model, whether all blocks read the stack's input, and none reads
            another's result. The tokens are then cut at each.
        obstacle: Given a block, names what keeps it from splitting, or returns None.
        second: A stack whose blocks run between these, on streams of their own with the same
            tokens. Each returns a residual, which the model adds to the image, and then its stream.
        by_frame: The layers between the blocks that regroup the tokens by frame.
    """

    blocks: Mapping[str, Mapping[str, Kind]]
    token_axes: tuple[int, ...] = (1,)
    follow: Mapping[str, Follow] = field(default_factory=dict)
    whole: tuple[str, ...] = ()
    key_masks: Mapping[str, Kind] = field(default_factory=dict)
    range_masks: Mapping[str, Callable[[Any], Sequence[RangeMask]]] = field(default_factory=dict)
    attention: str | tuple[str, ...] = ""
    side_attention: tuple[str, ...] = ()
    seam: Seam = comfy_seam
    has_image_attention: bool = False
    text_first: Callable[[Any], bool] = lambda model: True
    gathers_after: tuple[int, ...] = ()
    gathers_text: bool = False
    head: str | None = None
    keeps_tokens: bool = False
    shares_input: Callable[[Any], bool] = lambda model: False
    obstacle: Callable[[Any], str | None] = lambda block: None
    second: "Stack | None" = None
    by_frame: tuple[ByFrame, ...] = ()

    @property
    def attention_paths(self) -> tuple[str, ...]:
        return (self.attention,) if isinstance(self.attention, str) else self.attention

    def has_batch(self, stream: Tensor) -> bool:
        return stream.ndim > len(self.token_axes) + 1

    def flat(self, stream: Tensor, kind: Kind = IMAGE) -> Tensor:
        """View a stream as `[B, tokens, channels]`, which a stream of text alone always is."""
        if kind is TEXT:
            return stream
        first = self.token_axes[0]
        merged = stream.flatten(first, self.token_axes[-1])
        return merged.movedim(first, 1) if self.has_batch(stream) else merged[None]

    def shaped(self, flat: Tensor, like: Tensor, grid: Sequence[int] = ()) -> Tensor:
        """Undo `flat`, for a stream of the form of `like`. `grid` has its token axes' lengths."""
        first = self.token_axes[0]
        merged = flat.movedim(1, first) if self.has_batch(like) else flat[0]
        return merged.unflatten(first, grid or (-1, *[1] * (len(self.token_axes) - 1)))

    def shaped_as(self, kind: Kind, flat: Tensor, like: Tensor, grid: Sequence[int] = ()) -> Tensor:
        """As `shaped`, for a stream of any kind."""
        return flat if kind is TEXT else self.shaped(flat, like, grid)

    def grid(self, stream: Tensor) -> list[int]:
        """The lengths of a stream's token axes."""
        return [stream.shape[axis] for axis in self.token_axes]

    def blocks_of(self, model: nn.Module) -> list["Block"]:
        """Find the blocks. Raise LookupError, with the reason, if the model does not match."""
        found: list[tuple[nn.Module, str]] = []
        for name in self.blocks:
            modules: Any = model
            for part in name.split("."):
                modules = getattr(modules, part, None)
            if modules is None or not (found or modules):
                raise LookupError(f"it has no {name}, which its policy names")
            members = modules.values() if isinstance(modules, nn.ModuleDict) else modules
            found += [(module, name) for module in members]
        for module, list_name in found:
            streams = self.blocks[list_name]
            names = nested.signature_of(module).parameters
            arguments = (name.partition(".")[0] for name in streams)
            missing = [name for name in arguments if name not in names and not name.isdigit()]
            paths = {*self.side_attention, *(p for p in self.attention_paths if p[-1:] != "?")}
            missing += sorted(paths - dict(module.named_modules()).keys())
            if missing:
                raise LookupError(f"its blocks have no {missing[0]}, which its policy names")
            if obstacle := self.obstacle(module):
                raise LookupError(obstacle)
        text_first, ends = self.text_first(model), {-1, *self.gathers_after, len(found) - 1}
        if self.shares_input(model):
            ends.update(range(len(found)))
        return [
            Block(module, self, list_name, text_first, first=index - 1 in ends, last=index in ends)
            for index, (module, list_name) in enumerate(found)
        ]


BlockForward = Callable[[Inputs], BlockOutput]  # It takes the block's arguments by name.


def without_tuples(arguments: Inputs, streams: Iterable[str]) -> Inputs:
    """Replace each tuple `x` whose items are `streams` by the arguments `x.0`, `x.1` and so on."""
    tuples = {name.partition(".")[0] for name in streams if "." in name}
    result: Inputs = {}
    for name, value in arguments.items():
        is_tuple = name in tuples
        result |= (
            {f"{name}.{i}": item for i, item in enumerate(value)} if is_tuple else {name: value}
        )
    return result


def with_tuples(arguments: Inputs) -> Inputs:
    """The inverse of `without_tuples`."""
    result: Inputs = {}
    for path, value in arguments.items():
        name, is_item, _ = path.partition(".")
        result[name] = (*result.get(name, ()), value) if is_item else value
    return result


@dataclass(frozen=True, eq=False)
class Block:
    """One of a model's blocks, with what its policy says about it.

    Attributes:
        list_name: The model's attribute that holds this block, which is a key of `stack.blocks`.
        first: Whether the stack begins with this block, so that the tokens are cut here.
        last: Whether the stack ends with this block, so that the tokens are gathered here.
    """

    module: nn.Module
    stack: Stack
    list_name: str
    text_first: bool
    first: bool
    last: bool

    @property
    def streams(self) -> Mapping[str, Kind]:
        """The arguments that carry tokens, in the order in which the block returns them."""
        return self.stack.blocks[self.list_name]

    @property
    def attention_layers(self) -> list[nn.Module]:
        """The parts of the block that hold self-attention."""
        layers = dict(self.module.named_modules(remove_duplicate=False))
        paths = (path.removesuffix("?") for path in self.stack.attention_paths)
        return [layers[path] for path in paths if path in layers]

    @property
    def side_attention_layers(self) -> list[nn.Module]:
        return [self.module.get_submodule(path) for path in self.stack.side_attention]

    def wrap(
        self, overrides: Overrides, around: Callable[["Block", BlockForward, Inputs], object]
    ) -> None:
        """Have `around(block, run, arguments)` stand in for the forward, which `run` calls."""
        inner = self.module.forward
        signature = nested.signature_of(self.module)

        def forward(*args: object, **kwargs: object) -> object:
            def run(arguments: Inputs) -> BlockOutput:
                return nested.call_named(inner, len(args), with_tuples(arguments))

            named = nested.name_arguments(signature, args, kwargs)
            return around(self, run, without_tuples(named, self.streams))

        overrides.set(self.module, "forward", forward)

    def stream(self, arguments: Inputs, kind: Kind) -> Tensor | None:
        return next((arguments[name] for name, own in self.streams.items() if own is kind), None)

    def unchanged(self, arguments: Inputs) -> BlockOutput:
        """Return what the block would return if it did nothing."""
        streams = tuple(arguments[name] for name in self.streams)
        return streams if len(streams) > 1 else streams[0]

    def image_of(self, output: BlockOutput, count: int) -> Tensor:
        """Return the `count` image tokens in the block's output, as `[B, tokens, channels]`."""
        stream = self.stack.flat(self._image_stream(output))
        return stream[:, -count:] if self.text_first else stream[:, :count]

    def with_image(
        self, output: BlockOutput, count: int, image: Tensor, grid: Sequence[int] = ()
    ) -> BlockOutput:
        """Return `output` with `image` in place of its `count` image tokens.

        `image` may have any length. With several token axes, `grid` then has their lengths.
        """
        stack, stream = self.stack, self._image_stream(output)
        if JOINT in self.streams.values():
            flat = stack.flat(stream)
            parts = (flat[:, :-count], image) if self.text_first else (image, flat[:, count:])
            image, grid = torch.cat(parts, 1), ()
        elif not grid and image.shape[1] == count:
            grid = stack.grid(stream)
        image = stack.shaped(image, stream, grid)
        return nested.map_leaves(lambda part: image if part is stream else part, output)

    def side_streams(self, output: BlockOutput) -> list[Tensor]:
        """Return the streams in the block's output that every rank holds whole."""
        pairs = zip(nested.leaves(output), self.streams.values(), strict=True)
        return [stream for stream, kind in pairs if kind is SIDE]

    def with_side_streams(self, output: BlockOutput, streams: Sequence[Tensor]) -> BlockOutput:
        kinds, remaining = iter(self.streams.values()), iter(streams)
        return nested.map_leaves(
            lambda old: next(remaining) if next(kinds) is SIDE else old, output
        )

    def _image_stream(self, output: BlockOutput) -> Tensor:
        pairs = zip(nested.leaves(output), self.streams.values(), strict=True)
        return next(stream for stream, kind in pairs if kind in (IMAGE, JOINT))
