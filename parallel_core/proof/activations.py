"""Compares what each linear and convolution computes, without knowing how the split has cut it.

The output alone would hide a fault in a block whose gates are small, since in 16 bits the fault
may add less than rounding does. A layer's own result comes before the gate.

So a few tokens' rows of each layer's result are kept from the whole model. Under any exact split
some rank must compute each of them too, so its distance to the nearest row is only rounding.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor, nn

from ..layers.weight_guard import call_all_linears
from ..overrides import Overrides

_ROWS, _CHANNELS = 64, 64  # So many of a result's rows and channels are kept.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

Distances = dict[str, Tensor]  # For each layer's path, each kept row's distance to the nearest.


class LayerActivations(TypedDict):
    """What is kept of one layer's result. Only a result of the same `width` can hold its rows."""

    rows: Tensor  # They are `[tokens, channels]`, in fp32.
    width: int


Activations = dict[str, LayerActivations]  # The layers go by path, in the order of their calls.


@contextmanager
def recording_activations(model: nn.Module) -> Iterator[Activations]:
    """Yield the activations of the pass that runs within this."""
    activations: Activations = {}

    def take(path: str, result: Tensor) -> None:
        rows = _some_channels(result)
        rows = rows[_random_indices(_ROWS, len(rows)).to(rows.device)].cpu()
        rows = rows[rows.isfinite().all(1)]  # Padding may hold anything.
        if (
            path in activations
        ):  # A layer may be called for each chunk of tokens, or for each stream.
            rows = torch.cat([activations[path]["rows"], rows])
        activations[path] = LayerActivations(rows=rows, width=result.shape[-1])

    with _watching(model, take):
        yield activations


@contextmanager
def measuring(model: nn.Module, activations: Activations) -> Iterator[Distances]:
    """Yield the distances of the passes that run within this."""
    distances: Distances = {}

    def measure(path: str, result: Tensor) -> None:
        # Under tensor parallel a column has only some channels. The row after it has all again.
        if path in activations and activations[path]["width"] == result.shape[-1]:
            wanted, rows = activations[path]["rows"].to(result.device), _some_channels(result)
            # A distance from a matrix product would lose half of the digits.
            pairs = torch.cdist(wanted, rows, compute_mode="donot_use_mm_for_euclid_dist")
            nearest = pairs.nan_to_num(torch.inf, torch.inf).amin(1).cpu()
            distances[path] = nearest.minimum(distances.get(path, nearest))

    with _watching(model, measure):
        yield distances


def round_anew(model: nn.Module, overrides: Overrides) -> None:
    """Have each layer compute the same result with other rounding errors, as a split may.

    A layer is affine, so f(x) is the mean of f(x + d) and f(x - d). That holds whatever the format
    of the weights, so it also shows how coarsely a kernel quantises its input to fp8 or int8.
    """

    def run(
        layer: nn.Module, forward: Callable[..., Tensor], x: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        if type(x) is not Tensor or not x.is_floating_point():
            return forward(x, *args, **kwargs)
        generator = torch.Generator(x.device).manual_seed(0)  # The model's own draws must not move.
        size = x.abs() / 4
        if getattr(layer, "quant_format", None) == "int8_tensorwise":
            # A token's largest channel sets the step for all. Beside a trained model's outliers the
            # others round to zero, and would again unless they change by a whole step.
            size = size + x.abs().amax(-1, keepdim=True) / 127
        change = size * torch.empty_like(x).uniform_(-1, 1, generator=generator)
        above = forward(x + change, *args, **kwargs)
        return above.lerp(forward(x - change, *args, **kwargs), 0.5)

    call_all_linears(model, overrides)
    for _, layer in _layers(model):
        overrides.set(layer, "forward", partial(run, layer, layer.forward))


def _layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, layer in model.named_modules():
        is_linear = hasattr(layer, "in_features") and not any(True for _ in layer.children())
        if is_linear or isinstance(layer, _CONVOLUTIONS):
            yield path, layer


@contextmanager
def _watching(model: nn.Module, see: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Show each layer's result to `see`, with the channels last. A hook comes after any sum."""

    def hook(path: str, layer: nn.Module, _: object, result: object) -> None:
        if isinstance(result, Tensor) and result.numel():
            see(path, result.movedim(1, -1) if isinstance(layer, _CONVOLUTIONS) else result)

    with ExitStack() as stack:
        for path, layer in _layers(model):
            stack.enter_context(layer.register_forward_hook(partial(hook, path)))
        yield


def _some_channels(result: Tensor) -> Tensor:
    channels = _random_indices(_CHANNELS, result.shape[-1]).to(result.device)
    return result.index_select(-1, channels).reshape(-1, len(channels)).float()


def _random_indices(count: int, total: int) -> Tensor:
    """Choose the same indices on every rank. A fixed stride could meet only one head or column."""
    return torch.randperm(total, generator=torch.Generator().manual_seed(0))[:count]
