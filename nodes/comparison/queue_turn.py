"""Gives a comparison its turn in ComfyUI's queue, and tells the recorder when models are dropped.

Its item has no nodes, and never reaches ComfyUI's executor. Any prompt there that lacked the user's
nodes would empty the cache of their outputs, and the next run would load every model again.
"""

from collections.abc import Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any

import comfy.model_management
import execution
import torch
from comfy_execution.graph import DynamicPrompt
from comfy_execution.progress import reset_progress_state

from ..remote_model.recording import Recorder
from ..remote_model.running_prompt import Prompt
from .comparer import MARK, Comparer, frees_models

if TYPE_CHECKING:
    from server import PromptServer


def join_queue(comparer: Comparer, recorder: Recorder, server: "PromptServer") -> None:
    queue = server.prompt_queue
    stock_execute, stock_get_flags = execution.PromptExecutor.execute_async, queue.get_flags
    finished: list[str] = []

    @wraps(stock_execute)
    async def execute_async(
        executor: execution.PromptExecutor,
        prompt: Prompt,
        prompt_id: str,
        extra_data: Mapping[str, Any] | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        if prompt or MARK not in (extra_data or {}):
            recorder.forget_unless_in(prompt)
            await stock_execute(executor, prompt, prompt_id, extra_data or {}, *args, **kwargs)
        else:
            _take_turn(comparer, executor, prompt_id)
            finished.append(prompt_id)

    @wraps(stock_get_flags)
    def get_flags(reset: bool = True) -> dict[str, object]:
        """ComfyUI takes the flags after each item, and whenever one is set between items."""
        with queue.mutex:  # Until the recording is gone, the flags must say that it will be.
            flags = stock_get_flags(reset)
            if reset and frees_models(flags):
                recorder.forget()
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
