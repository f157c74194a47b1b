"""Gives a comparison its turn in ComfyUI's queue, and tells the recorder when models are dropped.

Its item has no nodes, and never reaches ComfyUI's executor. Any prompt there that lacked the user's
nodes would empty the cache of their outputs, and the next run would load every model again.
"""

from functools import partial, wraps
from typing import TYPE_CHECKING

import comfy.model_management
import execution
import torch
from comfy_execution.graph import DynamicPrompt
from comfy_execution.progress import reset_progress_state

from ..remote_model.recording import Recorder
from ..remote_model.running_prompt import Prompt
from .comparer import Comparer, frees_models

if TYPE_CHECKING:
    from server import PromptServer


def join_queue(comparer: Comparer, recorder: Recorder, server: "PromptServer") -> None:
    queue = server.prompt_queue
    stock_execute = execution.PromptExecutor.execute_async
    # Another pack may wrap the method on the queue before this, or on its class after this.
    earlier_get_flags = vars(queue).get("get_flags")
    finished: list[str] = []

    @wraps(stock_execute)
    async def execute_async(
        executor: execution.PromptExecutor,
        prompt: Prompt,
        prompt_id: str,
        *args: object,
        **kwargs: object,
    ) -> object:
        if not comparer.has_queued(prompt_id):
            recorder.forget_unless_in(prompt)
            result = await stock_execute(executor, prompt, prompt_id, *args, **kwargs)
            recorder.leave_card()
            return result
        _take_turn(comparer, executor, prompt_id)
        finished.append(prompt_id)
        return None

    def get_flags(reset: bool = True) -> dict[str, object]:
        """ComfyUI takes the flags after each item, and whenever one is set between items."""
        stock_get_flags = earlier_get_flags or partial(type(queue).get_flags, queue)
        recording = recorder.last
        with queue.mutex:  # Until the recording is gone, the flags must say that it will be.
            flags = stock_get_flags(reset)
            if reset and frees_models(flags):
                recorder.forget()
        del recording  # A model's end waits for the workers, and every route needs that mutex.
        while reset and finished:  # The page would list it as a job without a picture.
            queue.delete_history_item(finished.pop())
        return flags

    execution.PromptExecutor.execute_async, queue.get_flags = execute_async, get_flags
    recorder.is_on = True


def _take_turn(comparer: Comparer, executor: execution.PromptExecutor, item_id: str) -> None:
    # No page has this id, so none takes a progress bar of these steps for its own prompt's.
    executor.server.client_id = item_id
    reset_progress_state(item_id, DynamicPrompt({}))
    with torch.inference_mode():
        comparer.run(item_id)
        if comfy.model_management.DISABLE_SMART_MEMORY:  # ComfyUI does this after each prompt.
            comfy.model_management.unload_all_models()
    executor.success, executor.status_messages = True, []
    executor.history_result = {"outputs": {}, "meta": {}}
