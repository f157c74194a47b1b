"""The host's record of the replacements that workers have for one model."""

from collections.abc import Callable

from ..payloads import EncodedPatches, ModelId
from ..protocol import Request, Requests, request
from ..replacements import Replacements


class SentReplacements:
    """It lives as long as the workers keep that model open."""

    def __init__(self, model_id: ModelId, ask: Callable[[Request[None], bool], object]) -> None:
        """`ask` sends a request to those workers, and is told whether the user may cancel that."""
        self._model_id, self._ask = model_id, ask
        self._sent: Replacements | None = None
        self._is_known = True  # After a cancel, the workers may have the old ones or the new.

    def update(self, wanted: Replacements | None, cancellable: bool = True) -> None:
        """Have the workers hold `wanted`. At an ordinary step, this sends nothing."""
        if self._is_known and wanted is self._sent:
            return
        encoded = None
        if wanted:
            kept = self._sent.serialized.tensors if self._is_known and self._sent else {}
            tensors = {
                number: None if number in kept else (tensor, not tensor.is_cpu)
                for number, tensor in wanted.serialized.tensors.items()
            }
            encoded = EncodedPatches(pickles=wanted.serialized.pickles, tensors=tensors, answers={})
        self._is_known = False
        names = wanted.names if wanted else frozenset()
        asked = request(Requests.replace_code, model=self._model_id, code=encoded, names=names)
        self._ask(asked, cancellable)
        self._sent, self._is_known = wanted, True
