"""Patch parallelism (DistriFusion): each rank computes one band of the image.

What a layer needs of the other bands comes fresh, which is exact, or from the previous step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import nn

from ... import nested
from ...caching.skipping import Phase
from ...layers import model_patches
from ...layers.bases import with_staleness
from ...layers.branch_state import Signature, StepInfo
from ...layers.patch.bands import band_rows
from ...layers.patch.ops import BandCall, band_attention
from ...layers.patch.stale import Exchange, Histories
from ...layers.patch.unet import BandedLayers
from ...nested import CONTROLNETS, Inputs
from ...policies.banding import Banding
from ..mode import ExecutionMode
from .technique import Forward, Installation, PendingCall, Technique
from .tokens import TokenSplit


class _PatchParallel(Technique):
    """What UNets and transformers share: each branch's history, and each call's exchange."""

    def install(self, installation: Installation) -> None:
        super().install(installation)
        self._mesh, self._codec = installation.mesh, installation.codec
        self.forget()

    def forget(self) -> None:
        self._histories = Histories(self._plan.warmup_steps)

    def decide(self, call: PendingCall, mode: ExecutionMode) -> ExecutionMode:
        if not self._model_plan.keeps_history:
            return mode
        skipped = mode.phase is Phase.SKIP
        stale_mode = self._histories.stale_mode(call.step_info, call.signature, skipped)
        base_mode = with_staleness(mode.base_mode, stale_mode.stale)
        return replace(mode, stale_mode=stale_mode, base_mode=base_mode)

    def awaits_buffers(self, step_info: StepInfo, signature: Signature) -> bool:
        if step_info.steps is not None and step_info.steps <= self._plan.warmup_steps:
            return False  # The run ends before its first stale call.
        return self._model_plan.keeps_history and not self._histories.is_laid_out(signature)

    @contextmanager
    def _exchange(self, inputs: Inputs, mode: ExecutionMode) -> Iterator[Exchange]:
        mesh, device = self._mesh, nested.tensors(inputs)[0].device
        exchange = Exchange(mesh.tokens, mesh.background, mode.stale_mode, device, self._codec)
        try:
            yield exchange
        except model_patches.PatchRejected:
            exchange.abandon()
            raise
        exchange.finish()


class PatchOnTokens(_PatchParallel, TokenSplit):
    """In a transformer a band is a range of tokens, and only self-attention looks beyond it."""

    NAME = "Patch"

    def applies(self) -> bool:
        model_plan = self._model_plan
        return self._plan.patch > 1 and not (model_plan.banding or model_plan.attention_alone)

    def _compute(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        with self._exchange(inputs, mode) as exchange:
            attention = partial(band_attention, exchange, self._mesh.tokens.rank)
            return self._run_with(attention, forward, inputs)


class PatchOnBands(_PatchParallel):
    """In a UNet a band is some rows of every feature map. Convolutions and norms look beyond it."""

    def applies(self) -> bool:
        return self._model_plan.banding is not None

    def check(self) -> None:
        model_plan = self._model_plan
        assert model_plan.banding
        if unknown := model_plan.banding.unknown_parts(model_plan.model):
            model_plan.refuse("Patch", f"{unknown[0]} in {model_plan.family}")

    def check_latent(self, shape: Sequence[int]) -> None:
        model_plan = self._model_plan
        assert model_plan.banding
        height, unit = shape[-2], 2**model_plan.halvings
        band_rows(height, model_plan.halvings, self._plan.patch)  # It raises if rows are too few.
        if height % unit and not model_plan.banding.odd_heights(model_plan.model):
            raise ValueError(
                f"This model can be cut into bands only at heights that are multiples of "
                f"{unit}, and the latent's is {height}. Use {height - height % unit} or "
                f"{height + -height % unit}."
            )

    def install(self, installation: Installation) -> None:
        super().install(installation)
        self._layers = BandedLayers(installation.overrides)
        for network, model_plan in installation.networks.items():
            if model_plan.banding:
                installation.wrapped_layers.extend(self._replace(network, model_plan.banding))

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        if mode.unsplit:
            with self._layers.serving(None):
                return forward(inputs)
        group = self._mesh.tokens
        # The latent stays whole: the first convolution cuts its band from it.
        bands = self._model_plan.bands(nested.tensors(inputs)[0].shape, group.rank)
        inputs = model_patches.on_all_bands(inputs, self._model_plan.sites, group, bands)
        if CONTROLNETS in inputs:
            inputs = inputs | {
                CONTROLNETS: [c | {"hint": bands.cut(c["hint"])} for c in inputs[CONTROLNETS]]
            }
        everything_lags = self._plan.patch_mode == "distrifusion"
        with self._exchange(inputs, mode) as exchange:
            with self._layers.serving(BandCall(bands, exchange, everything_lags=everything_lags)):
                output = forward(inputs)
            return nested.map_tensors(lambda band: group.gather(band, 2, bands.heights), output)

    def _replace(self, network: nn.Module, banding: Banding) -> list[nn.Module]:
        """Put the band layers in, and return the convolutions and norms that they replace."""
        body = [module for _, module in banding.body_modules(network)]
        convolutions = [module for module in body if isinstance(module, nn.Conv2d)]
        norms = [module for module in body if isinstance(module, nn.GroupNorm)]
        prepadded = banding.prepadded(network)
        self._layers.install(
            convolutions={conv: prepadded.get(conv, 0) for conv in convolutions},
            norms=norms,
            pairs=banding.pairs(network),
            self_attention=banding.self_attention(network),
            seam=banding.seam,
        )
        return [*convolutions, *norms]
