"""Delta encoding of a call's arguments: only what has changed since the last step travels.

A worker keeps the last tensors of each branch, and the host keeps copies to compare with. So
conditioning crosses the pipe once in a run, and the latent at every step. A run's calls come from
`snapshots.py`, which has compared them on the GPU already, and so here their addresses suffice.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

import torch
from torch import Tensor

from .. import nested
from ..comfyui.second_model import SecondModel
from ..comm.downloads import differs, upload
from ..nested import Inputs, Residuals
from ..plan import layout_of, split, token_ratios
from .job import Call
from .messages import is_plain_tensor
from .patch_serializer import PatchDeserializer, SerializedPatches
from .payloads import EncodedInputs, EncodedPatches
from .snapshots import MAX_BRANCHES


class InputEncoder:
    """The host's copy of what each replica's workers have cached. It lasts for one run."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, int] = {}  # Each branch has one entry.
        self._sent: dict[tuple[int, int], list[Tensor]] = {}  # The key is (replica, entry).
        self._patch_tensors: defaultdict[int, set[int]] = defaultdict(set)  # The key is replica.
        self._answers: defaultdict[int, set[str]] = defaultdict(set)  # So is this one's.

    def encode(
        self, replica: int, call: Call, image_tokens: int | None = None
    ) -> Iterator[tuple[range, EncodedInputs]]:
        """Yield the ranks of one replica with their inputs, which differ only in residuals.

        `image_tokens` is the number that a transformer makes of these inputs, once that is known.
        """
        layout, residuals = layout_of(call.job.plan), call.inputs.get("control")
        # Residuals are large and new at every step, so they are neither compared nor kept.
        inputs = call.inputs if residuals is None else call.inputs | {"control": None}
        entry = self._entries.setdefault(call.step_info.branch, len(self._entries) % MAX_BRANCHES)
        patches = call.serialized_patches
        encoded = EncodedInputs(
            tree_spec=nested.tree_spec(inputs),
            entry=entry,
            tensors=self._changed_tensors(replica, entry, nested.tensors(inputs), call.is_snapshot),
            residuals=residuals,
            patches=self._encode_patches(replica, patches) if patches else None,
        )
        if residuals is None or call.unsplit or not (call.bands or image_tokens):
            yield layout.replica_ranks(replica), encoded
            return
        for token_rank in range(layout.tokens):
            if call.bands:
                own = nested.map_tensors(call.bands(token_rank).cut, residuals)
            else:
                own = _own_tokens(residuals, call, image_tokens or 0, token_rank)
            yield layout.tp_group(replica, token_rank), encoded | {"residuals": own}

    def _changed_tensors(
        self, replica: int, entry: int, tensors: list[Tensor], is_snapshot: bool
    ) -> list[Tensor | None]:
        """Return `tensors` with None for each that the workers have, and remember the others."""
        known = self._sent.get((replica, entry), [])
        changed = [
            None if index < len(known) and _is_same(known[index], tensor) else tensor
            for index, tensor in enumerate(tensors)
        ]

        def kept(tensor: Tensor) -> Tensor:
            return tensor if is_snapshot and is_plain_tensor(tensor) else tensor.clone()

        self._sent[replica, entry] = [
            known[index] if tensor is None else kept(tensor) for index, tensor in enumerate(changed)
        ]
        return changed

    def _encode_patches(self, replica: int, patches: SerializedPatches) -> EncodedPatches:
        kept = self._patch_tensors[replica] & patches.alive
        self._patch_tensors[replica] = kept | patches.tensors.keys()
        new = {number: (tensor, not tensor.is_cpu) for number, tensor in patches.tensors.items()}
        sent, self._answers[replica] = self._answers[replica], set(patches.answers)
        answers = {
            key: None if key in sent else (answer, any(t.is_cuda for t in nested.tensors(answer)))
            for key, answer in patches.answers.items()
        }
        tensors = new | dict.fromkeys(kept)
        return EncodedPatches(pickles=patches.pickles, tensors=tensors, answers=answers)


class InputDecoder:
    """A worker's cache of inputs and model patches, on its device. It lasts for one run."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: dict[int, list[Tensor]] = {}
        self._deserializer = PatchDeserializer(device)

    def forget_patches(self) -> None:
        self._deserializer.forget()

    def decode(
        self,
        encoded: EncodedInputs,
        run: int,
        second_models: Mapping[int, SecondModel] | None = None,
    ) -> tuple[Inputs, object]:
        """Return the call's arguments, and the model patches among them, if there are any."""
        entry, patches = encoded["entry"], encoded["patches"]
        tensors = self._entries[entry] = [
            self._entries[entry][index] if tensor is None else upload(tensor, self._device)
            for index, tensor in enumerate(encoded["tensors"])
        ]
        if patches:
            # A model patch may write into its arguments, and these are kept for the next step.
            tensors = [tensor.clone() for tensor in tensors]
        inputs = nested.unflatten(encoded["tree_spec"], tensors)
        if (residuals := encoded["residuals"]) is not None:
            inputs["control"] = nested.map_distinct(lambda t: upload(t, self._device), residuals)
        if not patches:
            return inputs, None
        self._deserializer.receive(patches["tensors"])
        self._deserializer.receive_answers(patches["answers"])
        self._deserializer.second_models = second_models or {}
        options = {
            kind: self._deserializer.deserialize(kind, pickled, run)
            for kind, pickled in patches["pickles"].items()
        }
        for entries in options.values():
            inputs["transformer_options"] |= entries
        return inputs, options.get("patches")


def _is_same(kept: Tensor, tensor: Tensor) -> bool:
    """Nothing writes into `kept`, so a view of the same memory has the same values."""
    if not (is_plain_tensor(kept) and is_plain_tensor(tensor)):
        return (kept.dtype, kept.device) == (tensor.dtype, tensor.device) and kept.equal(tensor)
    first, second = ((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in (kept, tensor))
    return first == second or not differs(kept, tensor)


def residual_key(call: Call) -> Hashable:
    """What fixes a transformer's image tokens, or None if its residuals cannot be cut by them."""
    # A model patch may add tokens, so their number is then not known in advance.
    is_known = call.last_block is not None and not call.serialized_patches
    if call.inputs.get("control") is None or not is_known:
        return None
    inputs = call.inputs | {"control": None}
    return (call.job.model_id, *(tensor.shape for tensor in nested.tensors(inputs)))


def _own_tokens(
    residuals: Residuals, call: Call, image_tokens: int, token_rank: int
) -> dict[str, list[object]]:
    """One rank's tokens of each `[B, tokens, width]`, with the count that they were cut for."""
    own = split(image_tokens, token_ratios(call.job.plan))[token_rank]

    def cut(index: int, residual: Tensor | None) -> object:
        if residual is None or index == call.last_block:
            return residual
        return (residual[:, own.start : own.stop], image_tokens)

    return {name: [cut(*entry) for entry in enumerate(row)] for name, row in residuals.items()}
