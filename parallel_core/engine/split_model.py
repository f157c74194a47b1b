"""Applies a plan to a model, for the workers and for `parallelize` alike."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Size, nn

from .. import nested
from ..caching.decision import FIRST_BLOCK, Agree, Decider, threshold_of
from ..caching.predictor import FeatureCache
from ..caching.signals import Curve
from ..caching.skipping import Phase, Skipping
from ..comm.codecs import codec_for
from ..comm.mesh import Mesh
from ..layers import model_patches
from ..layers.branch_state import Signature, StepInfo
from ..layers.compiled import CompiledBlocks
from ..layers.patch.ops import BandCall, band_attention
from ..layers.patch.stale import Exchange, Histories, StaleMode
from ..layers.patch.unet import BandedLayers
from ..layers.sequence.split_stack import SplitAttention, SplitStacks
from ..layers.sequence.ulysses_ring import SequenceAttention
from ..layers.tensor.sharding import split_layers
from ..layers.weight_guard import WeightGuard
from ..nested import CONTROLS, Inputs
from ..overrides import Overrides
from ..plan import Plan, token_ratios, tp_ratios
from ..policies.policy import Banding
from .model_plan import ModelPlan, sharding_for

Forward = Callable[[Inputs], Any]


@dataclass(frozen=True)
class ExecutionMode:
    """One way through the model: all that it depends on, beside its inputs."""

    stale_mode: StaleMode = field(default_factory=StaleMode)
    memory: FeatureCache | None = None
    phase: Phase = Phase.COMPUTE
    unsplit: bool = False  # every rank takes all bands or tokens

    @property
    def name(self) -> str:
        if self.unsplit:
            return "unsplit"
        if self.phase is Phase.COMPUTE:
            return "stale" if self.stale_mode.stale else "exact"
        return "skipped" if self.phase is Phase.SKIP else "probe"

    @property
    def retired(self) -> bool:
        return any(kept and kept.retired for kept in (self.stale_mode.history, self.memory))


class SplitModel:
    """One rank's share of a model, within its half of the batch.

    Whoever owns the weights cuts them, as `sharding_for` says. `controls` are split like `model`.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, mesh: Mesh, controls: Sequence[nn.Module] = ()
    ) -> None:
        self.model_plan = model_plan = ModelPlan(model, plan)
        self._model, self._plan, self._mesh = model, plan, mesh
        self._residuals = model_plan.policy.residuals if model_plan.policy else ()
        self._overrides = overrides = Overrides()
        # From the inside out. Bands replace what a layer computes, and shards add a sum to that.
        fits = {model: model_plan} | {control: ModelPlan(control, plan) for control in controls}
        compiled = [block for own in fits.values() if plan.compile for block in own.compilable()]
        self._compiled = CompiledBlocks(
            compiled, overrides, has_policy=model_plan.policy is not None
        )
        self._banded = BandedLayers(overrides) if model_plan.banding else None
        wrapped: list[nn.Module] = []
        for network, own in fits.items():
            if self._banded and own.banding:
                wrapped += _install_bands(self._banded, network, own.banding)
            sharding = sharding_for(network, plan, mesh.tp.rank)
            sharding.install(mesh.tp, overrides)
            wrapped += sharding.wrapped_layers
        weights, self._heads = token_ratios(plan), tp_ratios(plan)
        self._codec = codec_for(plan)
        self._sequence = SequenceAttention(mesh.tokens, plan.ulysses, weights, self._codec)
        # Layers are predicted around an attention that is idle, even on one rank.
        self._splits_stacks = bool(model_plan.blocks) and (
            mesh.tokens.size > 1 or model_plan.predicts_layers
        )
        self._stacks = SplitStacks(
            model_plan.family, model_plan.blocks * self._splits_stacks, mesh.tokens, weights
        )
        self._stacks.wrap_attention(overrides)
        self._skipping = self._install_cache(model)
        self._stacks.wrap_blocks(overrides)
        wrapped += self._skipping.predicted_layers
        self._guards = [WeightGuard(network, wrapped, overrides) for network in fits]
        self._compiled.shield_replacements()
        self.forget()

    def forget(self) -> None:
        """Drop all that is kept between calls."""
        self._histories = Histories(self._plan.warmup_steps)
        self._decider = Decider(self._plan, self._mesh.cpu_group)

    def remove(self) -> None:
        """Give the model back as it was, but for its weights."""
        self._overrides.undo()

    def signature(self, inputs: Inputs) -> Signature:
        """What fixes the size of all that is kept. A transformer has text and references too."""
        tensors = nested.tensors({k: v for k, v in inputs.items() if k not in self._residuals})
        sizes = [(t.shape, t.dtype) for t in (tensors[:1] if self._banded else tensors)]
        # A patch may take a layer's place, and that layer then keeps nothing.
        others = [(site, key) for site, key, _ in model_patches.model_patches_in(inputs)]
        others += [(CONTROLS, control["number"]) for control in inputs.get(CONTROLS, ())]
        return (*sizes, *((Size(), other) for other in others))

    def with_own_residuals(self, inputs: Inputs) -> Inputs:
        """`run` takes a UNet's residuals cut, as a host sends each rank only its own."""
        if not self._banded:
            return inputs
        bands = self.model_plan.bands(nested.tensors(inputs)[0].shape, self._mesh.tokens.rank)
        spatial = {name: inputs[name] for name in self._residuals if name in inputs}
        return inputs | nested.map_tensors(bands.cut, spatial)

    def decide(
        self,
        step_info: StepInfo,
        inputs: Inputs,
        run: Callable[[ExecutionMode], Any],
        agree: Agree = bool,
    ) -> ExecutionMode:
        """How a call goes. A CUDA graph may stand in for `run`, so nothing is decided there."""
        if _replaces_blocks(inputs) or not self.model_plan.keeps_state:
            return ExecutionMode()
        signature, memory, skip = self.signature(inputs), None, False
        if self._plan.cache != "none":
            memory, skip = self._decider.decide(
                step_info,
                signature,
                self._curve(inputs),
                lambda memory: run(ExecutionMode(memory=memory, phase=Phase.PROBE)),
                agree,
            )
        stale_mode = (
            self._histories.stale_mode(step_info, signature, skip)
            if self.model_plan.keeps_history
            else StaleMode()
        )
        return ExecutionMode(stale_mode, memory, Phase.SKIP if skip else Phase.COMPUTE)

    def awaits_history(self, step_info: StepInfo, inputs: Inputs) -> bool:
        """Whether this run has yet to allocate the stale buffers for calls like this one."""
        is_long_enough = step_info.steps is None or step_info.steps > self._plan.warmup_steps
        if not (self.model_plan.keeps_history and is_long_enough) or _replaces_blocks(inputs):
            return False
        return not self._histories.is_laid_out(self.signature(inputs))

    @property
    def image_tokens(self) -> int | None:
        """How many the last call has shared out, with those of reference images."""
        return self._stacks.image_tokens

    def describe_cache(self, inputs: Inputs) -> str:
        plan, curve = self._plan, self._curve(inputs)
        if plan.cache == "taylorseer":
            return f"taylorseer (interval {plan.cache_interval}, order {plan.cache_order})"
        return f"{plan.cache} ({curve.name}, threshold {threshold_of(plan, curve):g})"

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> Any:
        """Whole inputs in, the whole result out, on every rank."""
        if mode.phase is Phase.PROBE:  # models write into their options, and another way follows
            inputs = nested.map_leaves(lambda leaf: leaf, inputs)
        call = partial(self._run, forward, inputs, mode)
        with ExitStack() as stack:
            for guard in self._guards:
                stack.enter_context(guard.watching())
            return self._skipping.run(call, mode.memory, mode.phase)

    def _run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> Any:
        # Code from a node may keep state that a compiler would freeze, and is new at each call.
        options = inputs.get("transformer_options") or {}
        self._compiled.is_paused = any(map(callable, nested.leaves(options)))
        inputs = model_patches.on_all_heads(
            inputs, self.model_plan.sites, self._mesh.tp, self._heads
        )
        if not self._splits_stacks and not self._banded:
            return forward(inputs)
        if mode.unsplit:
            with self._banded.serving(None) if self._banded else self._stacks.unsplit():
                return forward(inputs)
        if mode.phase is Phase.SKIP:
            return self._run_tokens(
                forward, inputs, lambda call, _: call.query.new_zeros(call.query.shape)
            )
        if self._plan.patch == 1:
            return self._run_tokens(forward, inputs, self._sequence)
        group, device = self._mesh.tokens, nested.tensors(inputs)[0].device
        exchange = Exchange(group, self._mesh.background, mode.stale_mode, device, self._codec)
        try:
            if self._banded:
                output = self._run_bands(forward, inputs, self._banded, exchange)
            else:
                spread = partial(band_attention, exchange, group.rank)
                output = self._run_tokens(forward, inputs, spread)
        except model_patches.PatchRejected:
            exchange.abandon()
            raise
        exchange.finish()
        return output

    def _run_tokens(self, forward: Forward, inputs: Inputs, spread: SplitAttention) -> Any:
        residuals: list[list[Any]] = []

        def own_lists(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: own_lists(row) for key, row in value.items()}
            residuals.append(list(value))
            return residuals[-1]

        given = [name for name in self._residuals if inputs.get(name) is not None]
        inputs = inputs | {name: own_lists(inputs[name]) for name in given}
        with self._stacks.serving(spread, residuals):
            return forward(
                model_patches.on_all_tokens(
                    inputs, self.model_plan.sites, self._stacks, self.model_plan.blocks
                )
            )

    def _run_bands(
        self, forward: Forward, inputs: Inputs, banded: BandedLayers, exchange: Exchange
    ) -> Any:
        group = self._mesh.tokens
        # The latent stays whole: the first convolution cuts its band from it.
        bands = self.model_plan.bands(nested.tensors(inputs)[0].shape, group.rank)
        inputs = model_patches.on_all_bands(inputs, self.model_plan.sites, group, bands)
        if CONTROLS in inputs:
            inputs = inputs | {
                CONTROLS: [c | {"hint": bands.cut(c["hint"])} for c in inputs[CONTROLS]]
            }
        call = BandCall(bands, exchange, everything_lags=self._plan.patch_mode == "distrifusion")
        with banded.serving(call):
            output = forward(inputs)
        return nested.map_tensors(lambda band: group.gather(band, 2, bands.heights), output)

    def _curve(self, inputs: Inputs) -> Curve:
        assert self.model_plan.policy and self.model_plan.policy.signal
        first_block = self._plan.cache == "first_block"
        return (
            FIRST_BLOCK if first_block else self.model_plan.policy.signal.curve(self._model, inputs)
        )

    def _install_cache(self, model: nn.Module) -> Skipping:
        skipping, model_plan, method = Skipping(self._overrides), self.model_plan, self._plan.cache
        if method == "none" or not (model_plan.policy and model_plan.policy.signal):
            return skipping
        if method == "teacache":
            skipping.watch(model, model_plan.policy.signal)
        if model_plan.predicts_layers:
            skipping.predict_layers(
                split_layers([b.module for b in model_plan.blocks], model_plan.policy.shards)
            )
        else:
            skipping.predict_stacks(model_plan.blocks, but_first=method == "first_block")
        return skipping


def _replaces_blocks(inputs: Inputs) -> bool:
    """A patch in a block's place may run it or not, so nothing that is kept would line up."""
    return any(site == model_patches.BLOCKS for site, *_ in model_patches.model_patches_in(inputs))


def _install_bands(banded: BandedLayers, model: nn.Module, banding: Banding) -> list[nn.Module]:
    """Returns the convolutions and norms that it has replaced."""
    body = [module for _, module in banding.body_modules(model)]
    convolutions = [module for module in body if isinstance(module, nn.Conv2d)]
    norms = [module for module in body if isinstance(module, nn.GroupNorm)]
    prepadded = banding.prepadded(model)
    banded.install(
        convolutions={conv: prepadded.get(conv, 0) for conv in convolutions},
        norms=norms,
        pairs=banding.pairs(model),
        self_attention=banding.self_attention(model),
        seam=banding.seam,
    )
    return [*convolutions, *norms]
