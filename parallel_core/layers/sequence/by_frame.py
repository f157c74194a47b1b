"""Layers between the blocks in which each frame's tokens attend to that frame's sound or face.

Such a layer regroups its tokens by frame, but computes each token alone. So a rank pads its tokens
to whole frames, and gives the layer only those frames. Nothing travels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from ... import nested
from ...nested import Inputs
from ...overrides import Overrides
from .tokens import IMAGE, Tokens

LayerForward = Callable[[Inputs], Tensor]  # It takes the layer's arguments by name.


@dataclass(frozen=True, kw_only=True)
class ByFrame:
    """Says how layers between the blocks regroup the tokens. They take `[B, tokens, channels]`.

    Attributes:
        path: The layer, or a list of such layers, in the model.
        frames: The arguments that are `[B, frames, ...]`.
        stream: The argument that holds the tokens.
        length: The argument that says how many of the first tokens make the frames, if not all.
        returns_residual: Whether a layer returns only what the model then adds to the tokens.
        streamed: The list of parts, within the layer, that offload streams in place of all of it.
    """

    path: str
    frames: tuple[str, ...]
    stream: str = "x"
    length: str | None = None
    returns_residual: bool = False
    streamed: str | None = None

    def layers_of(self, model: nn.Module) -> list["FrameLayer"]:
        """Find the layers. Raise LookupError, with the reason, if the model does not match."""
        modules = dict(model.named_modules())
        for path in (self.path, *([f"{self.path}.{self.streamed}"] if self.streamed else [])):
            if path not in modules:
                raise LookupError(f"it has no {path}, which its policy names")
        found = modules[self.path]
        layers = list(found) if isinstance(found, nn.ModuleList) else [found]
        for layer in layers:
            names = nested.signature_of(layer).parameters
            for name in (self.stream, self.length, *self.frames):
                if name and name not in names:
                    raise LookupError(f"its {self.path} takes no {name}, which its policy names")
        return [FrameLayer(layer, self) for layer in layers]


@dataclass(frozen=True, eq=False)
class FrameLayer:
    """One of a model's layers that work by frame, with what its policy says about it."""

    module: nn.Module
    rule: ByFrame

    @property
    def streamable(self) -> list[nn.Module]:
        path = self.rule.streamed
        return list(self.module.get_submodule(path).children()) if path else [self.module]

    def wrap(
        self, overrides: Overrides, around: Callable[["FrameLayer", LayerForward, Inputs], Tensor]
    ) -> None:
        """Have `around(layer, run, arguments)` stand in for the forward, which `run` calls."""
        inner = self.module.forward
        signature = nested.signature_of(self.module)

        def forward(*args: object, **kwargs: object) -> Tensor:
            run = partial(nested.call_named, inner, len(args))
            return around(self, run, nested.name_arguments(signature, args, kwargs))

        overrides.set(self.module, "forward", forward)

    def unchanged(self, arguments: Inputs) -> Tensor:
        """Return what the layer would return if it did nothing."""
        stream: Tensor = arguments[self.rule.stream]
        return stream.new_zeros(()).expand_as(stream) if self.rule.returns_residual else stream

    def on_own_frames(self, tokens: Tokens, run: LayerForward, arguments: Inputs) -> Tensor:
        """Run the layer on this rank's tokens, and on the frames in which those lie."""
        rule, own = self.rule, tokens.image
        length = arguments[rule.length] if rule.length else tokens.lengths[IMAGE]
        count = arguments[rule.frames[0]].shape[1]
        frame_tokens, left_over = divmod(length, count)
        if left_over:
            raise ValueError(
                f"{type(self.module).__name__} got {count} frames for a video of {length} tokens. "
                "Make the conditioning at the latent's own length."
            )
        if own.start >= length:  # This rank holds only references, which belong to no frame.
            return self.unchanged(arguments)
        first, stop = own.start // frame_tokens, math.ceil(min(own.stop, length) / frame_tokens)
        before, after = own.start - first * frame_tokens, max(stop * frame_tokens - own.stop, 0)
        parts: Inputs = {
            name: arguments[name][:, first:stop]
            for name in rule.frames
            if arguments.get(name) is not None
        }
        if rule.length:
            parts[rule.length] = (stop - first) * frame_tokens
        if before or after:
            parts[rule.stream] = F.pad(arguments[rule.stream], (0, 0, before, after))
        return run(arguments | parts)[:, before : before + len(own)]
