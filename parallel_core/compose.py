"""Applies a plan to a model, for the workers and for `parallelize` alike."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from . import nested
from .comm.mesh import Mesh
from .layers.banded import BandedLayers
from .layers.bands import Bands, band_rows
from .layers.branches import Branches, Place
from .layers.exchange import Exchange, Turn
from .layers.overrides import Overrides
from .layers.patch import BandCall
from .layers.shard import Sharding
from .nested import Inputs
from .plan import Plan
from .policies import policy_for
from .policies.policy import Banding


def sharding_for(model: nn.Module, plan: Plan, rank: int) -> Sharding:
    policy = policy_for(model)
    return Sharding(model, policy.shards if policy and plan.tp > 1 else (), rank, plan.tp)


class Fit:
    """A plan checked against a model. It needs neither weights nor ranks, so the host has one."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._plan, self._family = plan, type(model).__name__
        self.policy = policy = policy_for(model)
        if plan.ulysses * plan.ring > 1:
            self._refuse("Sequence", self._family)
        if plan.tp > 1:
            if policy is None:
                self._refuse("Tensor", self._family)
            sharding_for(model, plan, rank=0)
        self.banding = policy.banding if policy and plan.patch > 1 else None
        if plan.patch > 1:
            if self.banding is None:
                self._refuse("Patch", self._family)
            if unknown := self.banding.unknown_parts(model):
                self._refuse("Patch", f"{unknown[0]} in {self._family}")
            self.halvings = self.banding.halvings(model)
            self._odd_heights = self.banding.odd_heights(model)

    def _refuse(self, technique: str, subject: str) -> NoReturn:
        or_tensor = ", or tensor parallel" if self.policy and technique != "Tensor" else ""
        raise ValueError(
            f"{technique} parallel has no policy for {subject}. "
            f"Use CFG parallel, which needs none{or_tensor}."
        )

    def obstacles(self, model: nn.Module, inputs: Inputs) -> list[str]:
        """Names whatever in this call the plan would change the effect of."""
        parts = [part for part in (self.policy, self.banding) if part is not None]
        return [name for part in parts for name in part.obstacles(model, inputs)]

    def check_latent(self, shape: Sequence[int]) -> None:
        if self._plan.patch == 1:
            return
        height, unit = shape[-2], 2**self.halvings
        band_rows(height, self.halvings, self._plan.patch)
        if height % unit and not self._odd_heights:
            raise ValueError(
                f"This model can be cut into bands only at heights that are multiples of {unit}, "
                f"and the latent's is {height}. Use {height - height % unit} or "
                f"{height + -height % unit}."
            )


class SplitModel:
    """One rank's share of a model, within its half of the batch.

    Whoever owns the weights cuts them, as `sharding` says.
    """

    def __init__(self, model: nn.Module, plan: Plan, mesh: Mesh) -> None:
        self.fit = Fit(model, plan)
        self._plan, self._mesh = plan, mesh
        self._overrides = Overrides()
        # Bands first: they replace what a layer computes, and shards add a sum around that.
        self._banded = self._install_bands(model, self.fit.banding) if self.fit.banding else None
        self.sharding = sharding_for(model, plan, mesh.tp.rank)
        self.sharding.install(mesh.tp, self._overrides)
        self.forget()

    def forget(self) -> None:
        """Drop all stale state."""
        self._branches = Branches(self._plan.warmup_steps)

    def remove(self) -> None:
        """Give the model back as it was, but for its weights."""
        self._overrides.undo()

    @property
    def uses_history(self) -> bool:
        return self._plan.patch > 1 and self._plan.patch_mode != "sync"

    def turn(self, place: Place, latent: Tensor) -> Turn:
        """Decide how a call runs. Apart from `run`, which a CUDA graph may stand in for."""
        if not self.uses_history:
            return Turn()
        return self._branches.turn(place, tuple(latent.shape), latent.dtype)

    def run(self, forward: Callable[[Inputs], Any], inputs: Inputs, turn: Turn) -> Any:
        """Whole inputs in, the whole result out, on every rank."""
        banding, group = self.fit.banding, self._mesh.patch
        if self._banded is None or banding is None:
            return forward(inputs)
        latent = nested.tensors(inputs)[0]
        height, width = latent.shape[-2:]
        bands = Bands(height, width, self.fit.halvings, group.size, group.rank)
        # The latent stays whole: the first convolution cuts its band from it.
        spatial = {name: inputs[name] for name in banding.spatial_inputs if name in inputs}
        inputs = inputs | nested.map_tensors(bands.cut, spatial)

        exchange = Exchange(group, self._mesh.patch_background, turn, latent.device)
        call = BandCall(bands, exchange, everything_lags=self._plan.patch_mode == "distrifusion")
        with self._banded.serving(call):
            output = forward(inputs)
        output = nested.map_tensors(lambda band: group.gather(band, 2, bands.heights), output)
        exchange.finish()
        return output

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
