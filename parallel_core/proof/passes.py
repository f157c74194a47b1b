"""The passes that workers make for a proof. They measure, and the host judges.

No pass changes a weight or keeps any state, and each starts from the same random seed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypedDict

import torch
from torch import Tensor, nn

from .. import nested
from ..comm.mesh import Mesh
from ..engine.engine import Denoiser
from ..engine.mode import ExecutionMode
from ..engine.split_model import SplitModel
from ..hardware.memory import is_out_of_memory
from ..layers.model_patches import PatchRejected
from ..nested import Inputs
from ..overrides import Overrides
from ..plan import Plan
from .activations import Activations, Distances, measuring, recording_activations, round_anew
from .fewer_blocks import Shortcuts, learn_shortcuts, take_shortcuts

OUT_OF_MEMORY = "there is too little free memory for its proof"
REJECTED = "its replaced code "  # A `PatchRejected`'s reason follows this.


class Provable(Denoiser, Protocol):
    """A rank's model, which can also run with the whole weights of the layers that it has cut."""

    def for_proof(self, whole: bool) -> AbstractContextManager[None]:
        """Within this the cut weights are `whole` or shards, with the same values in both cases."""


class Measured(TypedDict):
    """What one rank has found in a pass that should equal the whole model's."""

    output: list[Tensor]
    distances: Distances


class Reference(TypedDict):
    """What the whole model computes.

    `in_parts` is there if the batch was also run in parts, with their outputs one after another.
    If the model has raised on a part, it is a clause that says so.
    """

    output: list[Tensor]
    activations: Activations
    shortcuts: Shortcuts
    in_parts: Measured | str | None


def run_whole(
    model: Provable,
    inputs: Inputs,
    parts: Sequence[Inputs] = (),
    controlnets: Mapping[int, nn.Module] | None = None,
    all_blocks: bool = False,
) -> Reference | str:
    """Run the whole model on one rank alone. If it gives nothing to compare with, return why.

    No other rank waits for this one, so here the model may reject the input at no cost.
    """
    networks = _together(model, controlnets)
    # A block that is left out may have had an effect that later ones need, so all are tried too.
    for leaves_out in (False,) if all_blocks else (True, False):
        try:
            with model.for_proof(whole=True):
                reference = _reference(model, networks, inputs, parts, leaves_out)
            if not (leaves_out and isinstance(reference["in_parts"], str)):
                return reference
        except Exception as error:  # A model's code may fail in any way on an input of our making.
            if (cause := _cause_of(error)) == OUT_OF_MEMORY:
                break
    return cause


def run_rounding(
    model: Provable,
    inputs: Inputs,
    activations: Activations,
    shortcuts: Shortcuts,
    controlnets: Mapping[int, nn.Module] | None = None,
) -> Measured | str:
    """Measure how far the whole model gets from itself by rounding alone, or return why not."""
    networks = _together(model, controlnets)
    try:
        with model.for_proof(whole=True), Overrides() as overrides:
            take_shortcuts(networks, shortcuts, overrides)
            round_anew(networks, overrides)
            with measuring(networks, activations) as distances:
                return Measured(output=_checked(_run(model, inputs)), distances=distances)
    except Exception as error:
        return _cause_of(error)


def run_split(
    model: Provable,
    plan: Plan,
    mesh: Mesh,
    inputs: Inputs,
    unsplit: bool,
    activations: Activations,
    shortcuts: Shortcuts,
    controlnets: Mapping[int, nn.Module] | None = None,
) -> Measured:
    """Run this rank's part of the split, with the blocks that `run_whole` has run.

    If the call is `unsplit`, only its weights are split.
    """
    networks = _together(model, controlnets)

    def leave_out(network: nn.Module, overrides: Overrides) -> None:
        prefix = next(f"{name}." for name, each in networks.named_children() if each is network)
        own = {path: shortcut for path, shortcut in shortcuts.items() if path.startswith(prefix)}
        take_shortcuts(networks, own, overrides)

    with model.for_proof(whole=False):
        split = SplitModel(model.network, plan, mesh, controlnets, leave_out)
        try:
            # In a run it is the host that cuts a UNet's residuals.
            if split.model_plan.banding and not unsplit:
                bands = split.model_plan.bands(nested.tensors(inputs)[0].shape, mesh.tokens.rank)
                given = (name for name in split.model_plan.residuals if name in inputs)
                inputs = inputs | {
                    name: nested.map_tensors(bands.cut, inputs[name]) for name in given
                }
            with measuring(networks, activations) as distances, _fresh(inputs) as own:
                output = _on_cpu(split.run(model.forward, own, ExecutionMode(unsplit=unsplit)))
        finally:
            split.remove()
    return Measured(output=output, distances=distances)


def _together(model: Provable, controlnets: Mapping[int, nn.Module] | None) -> nn.Module:
    """Give all networks' layers one set of paths. A `ModuleList` would make each seem a block."""
    return nn.Sequential(model.network, *(controlnets or {}).values())


class _NoResult(Exception):
    """The whole model's output is such that any split would seem to equal it, or none."""


def _reference(
    model: Provable, networks: nn.Module, inputs: Inputs, parts: Sequence[Inputs], leaves_out: bool
) -> Reference:
    with Overrides() as overrides, recording_activations(networks) as activations:
        shortcuts = learn_shortcuts(networks, overrides) if leaves_out else {}
        output = _checked(_run(model, inputs))
    in_parts = _in_parts(model, networks, parts, activations, shortcuts) if parts else None
    return Reference(output=output, activations=activations, shortcuts=shortcuts, in_parts=in_parts)


def _in_parts(
    model: Provable,
    networks: nn.Module,
    parts: Sequence[Inputs],
    activations: Activations,
    shortcuts: Shortcuts,
) -> Measured | str:
    try:
        with Overrides() as overrides, measuring(networks, activations) as distances:
            take_shortcuts(networks, shortcuts, overrides)
            joined = nested.join_samples([_run(model, part) for part in parts])
    except Exception as error:  # A model whose batch holds frames may insist on all of them.
        if is_out_of_memory(error):
            raise
        return f"given a part of its batch, {_cause_of(error)}"
    return Measured(output=joined, distances=distances)


def _run(model: Provable, inputs: Inputs) -> list[Tensor]:
    with _fresh(inputs) as own:
        return _on_cpu(model.forward(own))


def _checked(output: list[Tensor]) -> list[Tensor]:
    if not all(tensor.isfinite().all() for tensor in output):
        raise _NoResult("the whole model's output is not finite")
    if not any(tensor.any() for tensor in output):
        raise _NoResult("the whole model's output is zero")
    return output


def _cause_of(error: Exception) -> str:
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, PatchRejected):
        return f"{REJECTED}{error}"
    return str(error) if isinstance(error, _NoResult) else f"the model raised {error!r}"


@contextmanager
def _fresh(inputs: Inputs) -> Iterator[Inputs]:
    """Yield a copy, as a model may write into its inputs. The random state is restored after."""
    device = nested.tensors(inputs)[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)
        yield nested.map_distinct(torch.clone, inputs)


def _on_cpu(output: object) -> list[Tensor]:
    return [tensor.to("cpu", torch.float32, copy=True) for tensor in nested.tensors(output)]
