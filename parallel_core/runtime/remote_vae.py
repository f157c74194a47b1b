"""Stands in for the VAE that a model patch holds. The VAE itself stays in ComfyUI.

A patch encodes its image again when the latent turns out to have another size. ComfyUI may have to
unload models for that, ours among them, which it cannot do in the middle of a call. So the call
ends with a `Question`, the host runs the VAE, and the call starts again with the answer at hand.
"""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from .. import nested
from ..layers.model_patches import PatchRejected
from .messages import tensor_frame
from .payloads import Question


class VaeOutline(NamedTuple):
    """What the host tells of a VAE's attributes."""

    number: int
    values: dict[str, object]
    methods: list[str]
    objects: list[str]


class RemoteVae:
    """It lives as long as the unpickled model patch that holds it.

    Attributes:
        encodings: How often it has encoded. A patch may keep the result, and so change.
        rejection: What it has raised, in case the patch has caught it.
    """

    def __init__(self, outline: VaeOutline, answers: Mapping[str, object]) -> None:
        """`answers` are by their question's key, and grow during the run."""
        self._outline, self._answers = outline, answers
        self.encodings = 0
        self.rejection: PatchRejected | None = None

    def __getattr__(self, name: str) -> object:
        if name in self._outline.values:
            return self._outline.values[name]
        if name in self._outline.methods:
            return partial(self._ask, name)
        if name in self._outline.objects:
            self.rejection = PatchRejected(f"uses the VAE's {name}, which stays in ComfyUI")
            raise self.rejection
        raise AttributeError(name)

    def _ask(self, method: str, /, *args: object, **kwargs: object) -> object:
        number, tensors = self._outline.number, nested.tensors([args, kwargs])
        outline = nested.map_tensors(lambda t: (t.shape, t.dtype), [number, method, args, kwargs])
        digest = hashlib.sha256(repr(outline).encode())
        for tensor in tensors:
            digest.update(tensor_frame(tensor))
        if (key := digest.hexdigest()) not in self._answers:
            question = Question(key=key, vae=number, method=method, args=args, kwargs=kwargs)
            self.rejection = self.rejection or PatchRejected(PatchRejected.NEEDS_VAE, question)
            raise self.rejection
        self.encodings += method.startswith("encode")
        return nested.map_tensors(Tensor.clone, self._answers[key])  # A patch may write into it.
