"""Applies a plan to a model, for the workers and for `parallelize` alike."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from . import nested
from .comm.mesh import Mesh
from .fit import Fit, sharding_for
from .layers.banded import BandedLayers
from .layers.bands import Bands
from .layers.branches import Place, Signature
from .layers.exchange import Exchange, Histories, Turn
from .layers.overrides import Overrides
from .layers.patch import BandCall, band_attention
from .layers.sequence import SequenceAttention
from .layers.split_stack import SplitStacks, Spread
from .nested import Inputs
from .plan import Plan
from .policies.policy import Banding

Forward = Callable[[Inputs], Any]


class SplitModel:
    """One rank's share of a model, within its half of the batch.

    Whoever owns the weights cuts them, as `sharding` says.
    """

    def __init__(self, model: nn.Module, plan: Plan, mesh: Mesh) -> None:
        self.fit = fit = Fit(model, plan)
        self._plan, self._mesh = plan, mesh
        self._residuals = fit.policy.residuals if fit.policy else ()
        self._overrides = overrides = Overrides()
        # From the inside out. Bands replace what a layer computes, and shards add a sum to that.
        self._banded = self._install_bands(model, fit.banding) if fit.banding else None
        self.sharding = sharding_for(model, plan, mesh.tp.rank)
        self.sharding.install(mesh.tp, overrides)
        self._sequence = SequenceAttention(mesh.tokens, plan.ulysses)
        self._stacks = SplitStacks(fit.family, fit.blocks, mesh.tokens)
        self._stacks.spread_attention(overrides)
        self._stacks.cut_and_gather(overrides)
        self.forget()

    def forget(self) -> None:
        """Drop all stale state."""
        self._histories = Histories(self._plan.warmup_steps)

    def remove(self) -> None:
        """Give the model back as it was, but for its weights."""
        self._overrides.undo()

    def signature(self, inputs: Inputs) -> Signature:
        """What fixes the size of all that is kept. A transformer has text and references too."""
        tensors = nested.tensors({k: v for k, v in inputs.items() if k not in self._residuals})
        return tuple((t.shape, t.dtype) for t in (tensors[:1] if self._banded else tensors))

    def turn(self, place: Place, inputs: Inputs) -> Turn:
        """Decide how a call runs. Apart from `run`, which a CUDA graph may stand in for."""
        if not self.fit.keeps_history:
            return Turn()
        return self._histories.turn(place, self.signature(inputs))

    def run(self, forward: Forward, inputs: Inputs, turn: Turn) -> Any:
        """Whole inputs in, the whole result out, on every rank."""
        if self._mesh.tokens.size == 1:
            return forward(inputs)
        if self._plan.patch == 1:
            return self._run_tokens(forward, inputs, self._sequence)
        group, device = self._mesh.tokens, nested.tensors(inputs)[0].device
        exchange = Exchange(group, self._mesh.background, turn, device)
        if self._banded:
            output = self._run_bands(forward, inputs, self._banded, exchange)
        else:
            spread = partial(band_attention, exchange, group.rank)
            output = self._run_tokens(forward, inputs, spread)
        exchange.finish()
        return output

    def _run_tokens(self, forward: Forward, inputs: Inputs, spread: Spread) -> Any:
        residuals: list[list[Any]] = []

        def own_lists(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: own_lists(row) for key, row in value.items()}
            residuals.append(list(value))
            return residuals[-1]

        given = [name for name in self._residuals if inputs.get(name) is not None]
        inputs = inputs | {name: own_lists(inputs[name]) for name in given}
        with self._stacks.serving(spread, residuals):
            return forward(inputs)

    def _run_bands(
        self, forward: Forward, inputs: Inputs, banded: BandedLayers, exchange: Exchange
    ) -> Any:
        group, (height, width) = self._mesh.tokens, nested.tensors(inputs)[0].shape[-2:]
        bands = Bands(height, width, self.fit.halvings, group.size, group.rank)
        # The latent stays whole: the first convolution cuts its band from it.
        spatial = {name: inputs[name] for name in self._residuals if name in inputs}
        inputs = inputs | nested.map_tensors(bands.cut, spatial)
        call = BandCall(bands, exchange, everything_lags=self._plan.patch_mode == "distrifusion")
        with banded.serving(call):
            output = forward(inputs)
        return nested.map_tensors(lambda band: group.gather(band, 2, bands.heights), output)

    def _install_bands(self, model: nn.Module, banding: Banding) -> BandedLayers:
        body = [module for _, module in banding.body_modules(model)]
        convolutions = [module for module in body if isinstance(module, nn.Conv2d)]
        prepadded = banding.prepadded(model)
        return BandedLayers(
            self._overrides,
            convolutions={conv: prepadded.get(conv, 0) for conv in convolutions},
            norms=[module for module in body if isinstance(module, nn.GroupNorm)],
            self_attention=banding.self_attention(model),
            seam=banding.seam,
        )
