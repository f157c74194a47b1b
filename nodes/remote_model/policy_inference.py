"""Gives a model that has no written policy an inferred one, which covers each of its calls."""

import logging
import time
import weakref
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import folder_paths
from torch import Tensor, nn

from ...parallel_core import nested
from ...parallel_core.comfyui.inference import infer_for, without_code
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.inference.merging import merge_policies
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import Plan, splits_image, token_degree
from ...parallel_core.planning.advice import Advice
from ...parallel_core.planning.model_plans import ModelPlans
from ...parallel_core.policies import policy_for
from ...parallel_core.policies.inferred import InferredPolicy, attach
from ...parallel_core.proof.proof_inputs import kind_of_call
from ...parallel_core.runtime.job import Job
from .auto_plan import AutoPlanner
from .capture_inputs import Step

_CALLS_KEPT = 64

log = logging.getLogger("distri")


class PolicyInference:
    """Infers one model's policy, and attaches it to the host's network.

    It lives in the host as long as the model, which it holds weakly. Every call that has other
    arguments or sizes than the earlier ones is traced, so nothing about a call is ever guessed.

    Attributes:
        text: The policy in force as JSON, which a job takes to the workers. None if there is none.
    """

    def __init__(self, denoiser: nn.Module, model_plans: ModelPlans, planner: AutoPlanner) -> None:
        self._denoiser, self._model_plans = weakref.ref(denoiser), model_plans
        self._planner = planner
        self._is_written = policy_for(model_plans.network) is not None
        self._family = type(model_plans.network).__name__
        self.text: str | None = None
        self._policy: InferredPolicy | None = None  # It stays, even while it is not in force.
        self._is_settled = False  # It is true from a run's first step to its end.
        self._by_call: dict[Hashable, InferredPolicy] = {}
        self._by_kind: dict[str, InferredPolicy] = {}
        self._failed: dict[str, str] = {}  # By the kind of step, how a split of tokens has failed.

    def is_needed(self, plan: Plan, is_auto: bool = False) -> bool:
        """Whether such a run needs an inferred policy. A cut of the batch needs none."""
        return not self._is_written and (is_auto or splits_image(plan))

    def with_policy(self, job: Job) -> Job:
        """Return the job with which the workers get the policy that is in force."""
        if job.source.inferred == self.text:
            return job
        return replace(job, source=replace(job.source, inferred=self.text))

    def as_far_as_known(self, plan: Plan) -> Plan:
        """Leave out of `plan` what cannot be checked before a first step has shown the inputs."""
        if self._is_settled or not self.is_needed(plan):
            return plan
        return replace(plan, tp=1, patch=1, ulysses=1, ring=1, shares=())

    def end_run(self) -> None:
        """The policy stays in force, but the next run may need another."""
        self._is_settled = False

    def set_aside(self) -> None:
        """Leave the model without a policy, for a run that needs none."""
        self._put_in_force(None)

    def begin_run(self, first_step: Step) -> None:
        """Put a policy in force for a run. If it can be, it is merged with the last run's.

        Workers load the model anew whenever its policy changes, so that must be rare.
        """
        found = self._infer(first_step.inputs | {"transformer_options": _options_of(first_step)})
        if obstacle := self._failed.get(first_step.kind):
            found = found.without_stacks(obstacle)
        self._put_in_force((self._policy and merge_policies(self._policy, found)) or found)
        self._is_settled = True

    def cover(self, inputs: Inputs, splits_tokens: bool) -> str | None:
        """Widen the policy so that it holds for this call too. If it cannot, return why."""
        assert self._policy
        alike = self._by_kind.get(kind_of_call(without_code(inputs))) or self._infer(inputs)
        if alike.eager_because and not self._policy.eager_because:
            self._put_in_force(replace(self._policy, eager_because=alike.eager_because))
        if not (splits_tokens and self._policy.stacks):
            return None  # Any attention can be split by heads, whatever the call.
        # The weights are cut by now, so the shards stay. This call's proof will test them.
        found = replace(self._infer(inputs), shards=self._policy.shards)
        merged = merge_policies(self._policy, found)
        if merged is None:
            cause = found.obstacle or "its blocks take other arguments than in the first step"
            return f"the policy inferred for {self._family} does not cover a call, as {cause}"
        self._put_in_force(merged)
        return None

    def fall_back(self, first_step: Step, obstacle: str) -> bool:
        """Have `begin_run` split attention alone in such steps. Return whether that is a change."""
        if self.text is None or self._policy is None or not self._policy.stacks:
            return False
        self._failed[first_step.kind] = obstacle
        return True

    def _infer(self, inputs: Inputs) -> InferredPolicy:
        key = _outline(inputs)
        if key not in self._by_call:
            self._by_call = dict(list(self._by_call.items())[-_CALLS_KEPT:])
            started, denoiser = time.perf_counter(), self._denoiser()
            assert denoiser is not None
            kind = kind_of_call(without_code(inputs))
            self._by_call[key] = infer_for(denoiser, inputs, self._by_kind.get(kind))
            self._by_kind.setdefault(kind, self._by_call[key])
            log.debug("Distri: traced %s in %.2f s", self._family, time.perf_counter() - started)
        return self._by_call[key]

    def _put_in_force(self, policy: InferredPolicy | None) -> None:
        if policy is not None and policy == self._policy and self.text:
            return
        text = policy.to_json() if policy else None
        self._policy = policy or self._policy
        if text != self.text:
            self.text = text
            attach(self._model_plans.network, text)
            self._model_plans.forget()
            self._planner.forget()
            if policy:
                log.info("Distri: %s has no written policy. %s", self._family, policy.in_words())
                self._save(policy)

    def _save(self, policy: InferredPolicy) -> None:
        """Leave the policy for `distri doctor --policy`. Nothing else reads it."""
        folder = Path(folder_paths.get_user_directory(), "distri", "inferred")
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._family}.json").write_text(policy.to_json(), encoding="utf-8")


def check_gain(model_plan: ModelPlan, advice: Advice) -> None:
    """Refuse to split attention alone where the planner expects that to gain nothing."""
    is_split = model_plan.attention_alone and token_degree(model_plan.plan) > 1
    if is_split and advice.speedup is not None and advice.speedup <= 1:
        assert model_plan.policy
        remedy = "Use tensor parallel" if model_plan.policy.shards else "Bypass that node"
        raise ValueError(
            f"The tokens of {model_plan.family} cannot be split, since "
            f"{model_plan.policy.unsplit_because}. Its attention alone can, but at this size that "
            f"should be no faster than one worker. {remedy}."
        )


def _options_of(step: Step) -> dict[str, object]:
    """The options of the step's calls, before ComfyUI has made any."""
    sigmas = step.options.get("sample_sigmas")
    return step.options | ({} if sigmas is None else {"sigmas": sigmas[:1]})


def _outline(inputs: Inputs) -> Hashable:
    """Describe a call, less the values of its tensors and floats, and its place in the run."""

    def described(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.shape
        return leaf if isinstance(leaf, int | str | None) else type(leaf)

    own = without_code(inputs)
    for name in ("sigmas", "sample_sigmas", "cond_or_uncond"):
        own["transformer_options"].pop(name, None)
    return repr(nested.map_leaves(described, own))
