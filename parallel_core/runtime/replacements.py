"""What packs have put in the place of a model's own code or settings, for the workers to do too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..nested import Inputs, map_tensors, tensors
from .patch_serializer import SerializedPatches

KIND = "replacements"  # Their pickle has this key.
EAGER_BECAUSE = "a node has replaced some of the model's code"


class Replacement(NamedTuple):
    """One value, and the attribute that it is put in. It travels as a plain tuple."""

    owner: object  # This is a class, a Python module, or else None for the denoiser.
    path: str  # Within the denoiser it has dots, as in "blocks.0.ffn.forward".
    value: object

    @property
    def place(self) -> str:
        return f"{getattr(self.owner, '__name__', 'diffusion_model')}.{self.path}"


@dataclass(frozen=True, eq=False)
class Replacements:
    """All replacements that are in force for a call. The host makes a new one after any change.

    Attributes:
        originals: They stay in the host, so that errors can name the nodes.
        digest: It covers the code and its settings, and is the same after a restart.
        names: All names and strings in the code and its data.
    """

    originals: Sequence[Replacement]
    serialized: SerializedPatches
    digest: str
    names: frozenset[str]

    def kind_of_call(self, inputs: Inputs) -> str:
        """Describe what the code may act on and stock code does not: sizes, and options' values.

        A chunked feed-forward begins at some number of tokens, and other code at some sigma.
        """
        options = inputs.get("transformer_options") or {}
        read = {name: options[name] for name in sorted(self.names & options.keys() - {"uuids"})}
        values = map_tensors(lambda t: t.tolist() if t.numel() < 1000 else t.shape, read)
        shapes = [tuple(t.shape) for t in tensors(inputs | {"transformer_options": None})]
        return f"{shapes} {values}"
