"""Applies a plan's techniques to one rank's model, in the order that `techniques.ORDER` fixes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from torch import Size, nn

from .. import nested
from ..caching.decision import Agree
from ..caching.skipping import Phase
from ..comm.mesh import Mesh
from ..layers import model_patches
from ..layers.branch_state import Signature, StepInfo
from ..nested import CONTROLNETS, Inputs
from ..overrides import Overrides
from ..plan import Plan
from ..policies import policy_for
from .controlnets import SplitControlNets
from .mode import ExecutionMode
from .model_plan import ModelPlan
from .techniques.guard import GuardWeights
from .techniques.technique import Forward, Installation, PendingCall


class SplitModel:
    """One rank's part of a model, within its replica. It lives as long as its `Engine`.

    Making one wraps the model's layers in place, and `remove` undoes that. The owner of the
    weights cuts them, as `sharding_for` says. ControlNets are split like the model.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        mesh: Mesh,
        controlnets: Mapping[int, nn.Module] | None = None,
        replace_blocks: Callable[[nn.Module, Overrides], None] = lambda *_: None,
    ) -> None:
        """What `replace_blocks` puts in a network's blocks' place gets only this rank's tokens."""
        networks, splits = {model: ModelPlan(model, plan)}, {}
        for number, network in (controlnets or {}).items():
            if (policy := policy_for(network)) and policy.stacks:
                own_plan = replace(plan, cache="none")
                splits[number] = SplitModel(network, own_plan, mesh, None, replace_blocks)
            else:
                networks[network] = ModelPlan(network, plan)
        self.model_plan = networks[model]
        self._controlnets = SplitControlNets(self.model_plan, mesh.tokens, splits)
        self._overrides = Overrides()
        self._techniques = self.model_plan.techniques()  # The innermost comes first.
        installation = Installation(mesh, self._overrides, model, networks)
        for technique in self._techniques:
            technique.install(installation)
        for network in networks:
            replace_blocks(network, self._overrides)
        for technique in reversed(self._techniques):
            technique.finish_install(installation)

    def decide(
        self,
        step_info: StepInfo,
        inputs: Inputs,
        probe: Callable[[ExecutionMode], object],
        agree: Agree = bool,
    ) -> ExecutionMode:
        """Decide how a call runs. A CUDA graph may replace `run`, so nothing is decided there."""
        if not self._may_keep_state(inputs):
            return ExecutionMode()
        call = PendingCall(step_info, self.signature(inputs), inputs, probe, agree)
        return self._controlnets.decide(call, self.mode_for(call))

    def mode_for(self, call: PendingCall, phase: Phase = Phase.COMPUTE) -> ExecutionMode:
        """Have each technique decide. A ControlNet's `phase` is given by its denoiser's cache."""
        mode = ExecutionMode(phase=phase)
        for technique in reversed(self._techniques):
            mode = technique.decide(call, mode)
        return mode

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        """Run one pass. Every rank passes the whole inputs, and gets the whole result."""
        inputs = self._controlnets.with_residuals(forward, inputs, mode)
        for technique in self._techniques:
            forward = partial(technique.run, forward, mode=mode)
        return forward(inputs)

    def run_outside_blocks(self, forward: Forward, inputs: Inputs) -> object:
        """Run the model's code around its blocks, where only tensor parallel's layers are split."""
        guard = next(part for part in self._techniques if isinstance(part, GuardWeights))
        return guard.run(forward, inputs, ExecutionMode())

    def forget(self) -> None:
        """Drop all that is kept from one call to the next."""
        for technique in self._techniques:
            technique.forget()
        for controlnet in self._controlnets.splits.values():
            controlnet.forget()

    def remove(self) -> None:
        """Give the model back as it was, except that cut weights stay cut."""
        self._overrides.undo()
        for controlnet in self._controlnets.splits.values():
            controlnet.remove()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within this the model is as `remove` leaves it. All that is kept between calls stays."""
        with self._overrides.suspended(), ExitStack() as stack:
            for controlnet in self._controlnets.splits.values():
                stack.enter_context(controlnet.suspended())
            yield

    def signature(self, inputs: Inputs) -> Signature:
        """The properties of a call that fix the sizes of all that is kept for its branch."""
        residuals = self.model_plan.residuals
        tensors = nested.tensors({k: v for k, v in inputs.items() if k not in residuals})
        if self.model_plan.banding:
            # Only the latent counts in a UNet. A transformer also keeps text and references.
            tensors = tensors[:1]
        sizes = [(tensor.shape, tensor.dtype) for tensor in tensors]
        # A model patch may take a layer's place, and that layer then keeps nothing.
        others = [(site, key) for site, key, _ in model_patches.model_patches_in(inputs)]
        others += [
            (CONTROLNETS, controlnet["number"]) for controlnet in inputs.get(CONTROLNETS, ())
        ]
        return (*sizes, *((Size(), other) for other in others))

    def awaits_buffers(self, step_info: StepInfo, inputs: Inputs) -> bool:
        """Whether this run has yet to allocate the stale buffers for calls like this one."""
        if not (self.model_plan.keeps_history and self._may_keep_state(inputs)):
            return False
        signature = self.signature(inputs)
        return any(technique.awaits_buffers(step_info, signature) for technique in self._techniques)

    @property
    def image_tokens(self) -> int | None:
        """How many tokens the last pass divided among the ranks, with any reference images'."""
        counts = (technique.image_tokens for technique in self._techniques)
        return next((count for count in counts if count is not None), None)

    def _may_keep_state(self, inputs: Inputs) -> bool:
        if not self.model_plan.keeps_state:
            return False
        # A cache would hold what a model patch adds between blocks, which it would then add twice.
        if any(s.between_blocks for s in model_patches.sites_in(inputs, self.model_plan.sites)):
            return False
        # A model patch in a block's place may run the block or not, so no state would line up.
        sites = (site for site, *_ in model_patches.model_patches_in(inputs))
        return model_patches.BLOCKS not in sites
