"""Applies a plan to a model, for the workers and for `parallelize` alike."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from . import nested
from .comm.mesh import Mesh
from .layers.banded import BandedLayers
from .layers.bands import Bands, band_rows
from .layers.branches import Branches, Place
from .layers.exchange import Exchange, Turn
from .layers.overrides import Overrides
from .layers.patch import BandCall
from .nested import Inputs
from .plan import Plan
from .policies import policy_for


class Fit:
    """A plan checked against a model. It needs neither weights nor ranks, so the host has one."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        family = type(model).__name__
        self.policy = policy = policy_for(model)
        self._plan = plan
        for name, degree in (("Tensor", plan.tp), ("Sequence", plan.ulysses * plan.ring)):
            if degree > 1:
                raise ValueError(
                    f"{name} parallel has no policy for {family}. Use patch or CFG parallel."
                )
        if plan.patch == 1:
            return
        unknown = policy.unknown_parts(model) if policy else []
        if policy is None or unknown:
            subject = f"{unknown[0]} in {family}" if unknown else family
            raise ValueError(
                f"Patch parallel has no policy for {subject}; it covers UNets such as SD 1.5 and "
                "SDXL. Use CFG parallel, which needs no policy, or a patch degree of 1."
            )
        self.halvings = policy.halvings(model)
        self._odd_heights = policy.odd_heights(model)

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
    """One rank's share of a model, within its half of the batch."""

    def __init__(self, model: nn.Module, plan: Plan, mesh: Mesh) -> None:
        self.fit = Fit(model, plan)
        self._plan, self._mesh = plan, mesh
        self._overrides = Overrides()
        self._banded = self._install_bands(model) if plan.patch > 1 else None
        self.forget()

    def forget(self) -> None:
        """Drop all stale state."""
        self._branches = Branches(self._plan.warmup_steps)

    def remove(self) -> None:
        """Give the model back as it was."""
        self._overrides.undo()

    @property
    def uses_history(self) -> bool:
        return self._plan.patch > 1 and self._plan.patch_mode != "sync"

    def turn(self, place: Place, latent: Tensor) -> Turn:
        """Decide how a call runs. Apart from `run`, which a CUDA graph may stand in for."""
        if not self.uses_history:
            return Turn()
        return self._branches.turn(place, (latent.shape, latent.dtype))

    def run(self, forward: Callable[[Inputs], Any], inputs: Inputs, turn: Turn) -> Any:
        """Whole inputs in, the whole result out, on every rank."""
        policy, group = self.fit.policy, self._mesh.patch
        if self._banded is None or policy is None:
            return forward(inputs)
        latent = nested.tensors(inputs)[0]
        height, width = latent.shape[-2:]
        bands = Bands(height, width, self.fit.halvings, group.size, group.rank)
        # The latent stays whole: the first convolution cuts its band from it.
        spatial = {name: inputs[name] for name in policy.spatial_inputs if name in inputs}
        inputs = inputs | nested.map_tensors(bands.cut, spatial)

        exchange = Exchange(group, self._mesh.patch_background, turn, latent.device)
        call = BandCall(bands, exchange, everything_lags=self._plan.patch_mode == "distrifusion")
        with self._banded.serving(call):
            output = forward(inputs)
        output = nested.map_tensors(lambda band: group.gather(band, 2, bands.heights), output)
        exchange.finish()
        return output

    def _install_bands(self, model: nn.Module) -> BandedLayers:
        policy = self.fit.policy
        assert policy is not None
        body = [module for _, module in policy.body_modules(model)]
        convolutions = [module for module in body if isinstance(module, nn.Conv2d)]
        prepadded = policy.prepadded(model)
        return BandedLayers(
            self._overrides,
            convolutions={conv: prepadded.get(conv, 0) for conv in convolutions},
            norms=[module for module in body if isinstance(module, nn.GroupNorm)],
            self_attention=policy.self_attention(model),
            seam=policy.seam,
        )
