"""Compression `residual`: gives the codec the bases of each call's branch. Approximate."""

from dataclasses import replace

from ... import nested
from ...caching.skipping import Phase
from ...comm.codecs import ResidualCodec
from ...layers.bases import Bases, decide_bases
from ...layers.branch_state import Branches
from ...nested import Inputs
from ...plan import micro_batches_of
from ..mode import ExecutionMode
from .technique import Forward, Installation, PendingCall, Technique


class ResidualCompression(Technique):
    """Owns every branch's bases. The other codecs keep nothing, and so need no technique."""

    def applies(self) -> bool:
        return self._model_plan.keeps_bases

    def install(self, installation: Installation) -> None:
        assert isinstance(installation.codec, ResidualCodec)
        self._codec = installation.codec
        self.forget()

    def forget(self) -> None:
        self._branches = Branches(Bases)

    def decide(self, call: PendingCall, mode: ExecutionMode) -> ExecutionMode:
        skipped = mode.phase is Phase.SKIP
        order = None
        if micro_batches_of(self._plan) > 1:
            # They wait for each other where a residual is added, and then send in another order.
            residuals = [call.inputs.get(name) for name in self._model_plan.residuals]
            order = len(nested.tensors(residuals))
        base_mode = decide_bases(self._branches, call.step_info, call.signature, skipped, order)
        return replace(mode, base_mode=base_mode)

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        bases = mode.base_mode.bases
        if bases is None:
            return forward(inputs)
        try:
            with self._codec.serving(bases.buffers, mode.base_mode.is_first):
                return forward(inputs)
        except BaseException:
            bases.current = False  # The ranks may go on, as after a model patch was rejected.
            raise
