"""Has one worker run a method of a model whose plan is not chosen yet."""

from collections.abc import Callable

from ...comfyui.lora import portable
from ...plan import Plan
from ..job import Job
from ..payloads import MethodCall
from ..protocol import Requests, request
from .placement import open_requests
from .pool import Pool
from .sent_replacements import SentReplacements


class UnplacedModel:
    """A model that the pool's first worker has mapped whole, and of which it places nothing.

    The worker loads only the weights that a method reads, so the denoiser's blocks are loaded
    once, when the plan is known. The session keeps this until then, or until the run ends.
    """

    def __init__(self, pool: Pool, job: Job, check_cancel: Callable[[], None]) -> None:
        self._pool, self._source, self._check_cancel = pool, job.source, check_cancel
        # The same worker may still hold the model as the last run placed it.
        self._model_id = (job.model_id, "unplaced")
        self._is_open = False
        self._read_keys: set[str] = set()
        self._replacements = SentReplacements(
            self._model_id, lambda message, _: pool.ask({0: message}, check_cancel)
        )

    def serves(self, pool: Pool, job: Job) -> bool:
        is_same_model = job.model_id == self._model_id[0] and job.source == self._source
        return is_same_model and pool is self._pool

    def call_method(self, job: Job, call: MethodCall) -> object:
        """Run the method with the LoRAs of the weights that it reads.

        Only a call shows which weights those are, so it is repeated if any of them lacked its LoRA.
        """
        if not self._is_open:
            whole = Job(self._model_id, job.source, None, {}, Plan(), (self._pool.devices[0],))
            self._pool.ask(open_requests(whole, self._check_cancel), self._check_cancel)
            self._is_open = True
        self._replacements.update(job.replacements)
        while True:
            sent = {key: row for key, row in job.lora_patches.items() if key in self._read_keys}
            asked = request(
                Requests.call_method_unplaced,
                model=self._model_id,
                call=call,
                lora_patches=dict(portable(sent)),
            )
            result = self._pool.ask({0: asked}, self._check_cancel)[0]
            self._read_keys.update(result["read_keys"])
            if self._read_keys & job.lora_patches.keys() == sent.keys():
                return result["output"]

    def close(self) -> None:
        """Have the worker forget the model, and do not wait for its answer."""
        if not self._pool.closed:
            self._pool.send({0: request(Requests.close, model=self._model_id)})
