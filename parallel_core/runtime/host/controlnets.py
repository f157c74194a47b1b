"""Sends a model's ControlNets to its workers, and drops those that no run uses."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...comfyui.gguf.weight import values_of
from ...comfyui.lora import in_batches
from ...hardware.memory import gigabytes
from ..job import ControlNetSpec, Job
from ..payloads import ModelId
from ..protocol import Request, Requests, request

log = logging.getLogger("distri")


class PlacedControlNets:
    """The host's record of the ControlNets that the workers hold beside one model.

    It lives as long as that model's `WeightPlacement`.
    """

    def __init__(self, model_id: ModelId, ask_all: Callable[[Request[None]], object]) -> None:
        self.nbytes = 0.0  # This is their size on the rank with the largest shards.
        self._model_id, self._ask_all = model_id, ask_all
        self._complete: dict[int, ControlNetSpec] = {}  # These specs hold no weights.
        self._has_incomplete = False  # A run was cancelled while one was being sent.

    def __bool__(self) -> bool:
        return bool(self._complete)

    def drop_idle(self, job: Job, spare_bytes: float) -> None:
        """Drop those that the job does not use, if memory is short or new ones are coming.

        Otherwise they stay, since a workflow's next sampler may use them again.
        """
        used = {controlnet.number for controlnet in job.controlnets}
        idle = [spec for number, spec in self._complete.items() if number not in used]
        idle_bytes = sum(spec.largest_shard_bytes(job.plan) for spec in idle)
        must_go = spare_bytes < idle_bytes or not used <= self._complete.keys()
        if self._has_incomplete or (idle_bytes > 0 and must_go):
            self._hold_only(job, [c for c in job.controlnets if c.number in self._complete])

    def add_missing(self, job: Job) -> None:
        if any(controlnet.number not in self._complete for controlnet in job.controlnets):
            self._hold_only(job, job.controlnets)

    def forget(self) -> None:
        """Record that the workers have been told to drop all of this model's ControlNets."""
        self._complete, self.nbytes = {}, 0

    def _hold_only(self, job: Job, wanted: Sequence[ControlNetSpec]) -> None:
        new = [spec for spec in wanted if spec.number not in self._complete]
        self._complete = {s.number: self._complete[s.number] for s in wanted if s not in new}
        self.nbytes = sum(spec.largest_shard_bytes(job.plan) for spec in wanted)
        self._has_incomplete = True
        model, configs = self._model_id, {spec.number: spec.config for spec in wanted}
        self._ask_all(request(Requests.keep_controlnets, model=model, configs=configs))
        for spec in new:
            if spec.is_second_model:
                log.info(
                    "Distri: sending a second model of %s to each worker", gigabytes(spec.nbytes)
                )
            # A Control-LoRA shares the model's weights, which may be a GGUF file's.
            for batch in in_batches((name, values_of(w)) for name, w in spec.weights.items()):
                self._ask_all(
                    request(
                        Requests.fill_controlnet, model=model, number=spec.number, weights=batch
                    )
                )
            self._complete[spec.number] = replace(spec, weights={})
        self._has_incomplete = False
