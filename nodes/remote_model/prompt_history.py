"""Learns from ComfyUI's queue and history what its prompts had to do with Distri.

No code of ours runs in a prompt without our nodes, or in one that ComfyUI answers from its cache,
and ComfyUI has no hook for a prompt's outcome. So the history is read when the status is asked for,
and before each run. The queue's own lock keeps two threads from entering a prompt twice.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from comfy_execution.progress import get_progress_state

from ...parallel_core.runtime.host.run_history import RunHistory
from ...parallel_core.runtime.host.run_record import Origin, RunRecord
from ...parallel_core.runtime.host.status_keys import PromptStatus, PromptUse
from . import lora_warnings
from .prompt_use import DECODER, is_our_class, our_classes_in, use_without_run
from .running_prompt import QueueItem, running_item, server

Event = Mapping[str, Any]

_OUR_CODE = [str(Path(__file__).parents[2] / folder) for folder in ("nodes", "parallel_core")]


class _EndedPrompt(NamedTuple):
    item: QueueItem
    events: Mapping[str, Event]  # These are those of the websocket, by their names.
    started: float = 0.0


def last_prompt(history: RunHistory) -> PromptStatus | None:
    """Tell of the prompt in progress or the last one. Any thread may ask."""
    running = running_item()  # This is read first, so that a prompt that ends now is not missed.
    catch_up(history)
    if not (running and running.nodes):  # A comparison takes its turn as an empty prompt.
        return history.last_prompt
    use: PromptUse = "pending" if our_classes_in(running) else "unused"
    return PromptStatus(prompt_id=running.id, distri="ran" if _has_run(history, running) else use)


def catch_up(history: RunHistory) -> None:
    """Enter the prompts that have ended since the last call. Any thread may do so."""
    if not (page := server()):
        return
    queue = page.prompt_queue
    with queue.mutex:
        for prompt in _started_after(history.read_until, queue.history):
            history.read_until = prompt.started
            _enter(history, prompt)
        if not queue.currently_running:
            _enter_if_deleted(history, queue.history)


def _started_after(time: float, entries: Mapping[str, Any]) -> list[_EndedPrompt]:
    """A client may use an id twice, so the order of the entries is not that of the prompts."""
    found = []
    for entry in entries.values():
        match entry:  # Other packs add entries too, in shapes of their own.
            case {
                "prompt": [_, _, _, _, _, *_] as item,
                "status": {"messages": [["execution_start", {"timestamp": _} as start], *rest]},
            } if (started := _time_of(start)) > time:
                found.append(_EndedPrompt(QueueItem.of(item), dict(rest), started))
    return sorted(found, key=lambda prompt: prompt.started)


def _enter(history: RunHistory, prompt: _EndedPrompt) -> None:
    _settle_run(history, prompt)
    item, has_succeeded = prompt.item, "execution_success" in prompt.events
    cached = prompt.events.get("execution_cached", {}).get("nodes", ())
    use = "ran" if _has_run(history, item) else use_without_run(item, cached, has_succeeded)

    outputs = {(key, item.nodes[key]["class_type"]) for key in item.outputs}
    if failure := prompt.events.get("execution_error"):
        run = _last_run_of(history, item)
        if run and run.outcome == "failed":
            history.failed_outputs = outputs
        elif our_classes_in(item) and _is_ours(failure):
            history.failed_outputs = outputs
            _enter_mistake(history, item, failure)
            if use == "cached" and failure["node_type"] != DECODER:
                use = "not_reached"  # Only an earlier sampler was cached.
    # A mistake may also be mended by going back to what is cached, or by bypassing our nodes.
    elif has_succeeded and (use != "unused" or outputs == history.failed_outputs):
        history.forget_error(before=prompt.started)
    history.last_prompt = PromptStatus(prompt_id=item.id, distri=use)


def _settle_run(history: RunHistory, prompt: _EndedPrompt) -> None:
    """Give a run that no stock sampler has ended the outcome of its node."""
    run = _last_run_of(history, prompt.item)
    if run is None or run.origin.kind == "sampler":
        return
    failure, cancel = map(prompt.events.get, ("execution_error", "execution_interrupted"))
    if failure and failure["node_id"] == run.origin.node_id:
        history.end(run, "failed", _message_of(failure), _time_of(failure))
    elif cancel and cancel["node_id"] == run.origin.node_id:
        history.end(run, "cancelled")
    elif run.is_running:
        history.end(run, "finished")


def _enter_mistake(history: RunHistory, item: QueueItem, failure: Event) -> None:
    """What Distri has raised outside a run has kept one from starting, unless in a decode."""
    message, time = _message_of(failure), _time_of(failure)
    if failure["node_type"] == DECODER:
        history.note_error(message, time)
    else:
        run = history.add_run("", Origin("mistake", item.id, failure["node_id"]))
        run.started = time
        history.end(run, "failed", message, time)


def _enter_if_deleted(history: RunHistory, entries: Mapping[str, Any]) -> None:
    """The user may clear the history before it is read. ComfyUI still has the last prompt."""
    state, known = get_progress_state(), history.last_prompt
    nodes = state.dynprompt.get_original_prompt()
    if not nodes or state.prompt_id in entries or (known and known["prompt_id"] == state.prompt_id):
        return
    item = QueueItem(state.prompt_id, nodes, {}, outputs=list(nodes))
    _settle_run(history, _EndedPrompt(item, events={}))
    if _has_run(history, item):
        history.last_prompt = PromptStatus(prompt_id=item.id, distri="ran")
    elif our_classes_in(item):
        history.last_prompt = None  # Only its entry could tell why it has had no run.
    else:
        history.last_prompt = PromptStatus(prompt_id=item.id, distri="unused")


def _last_run_of(history: RunHistory, item: QueueItem) -> RunRecord | None:
    run = history.last
    return run if run and run.origin.prompt_id == item.id else None


def _has_run(history: RunHistory, item: QueueItem) -> bool:
    run = _last_run_of(history, item)
    return run is not None and run.origin.kind != "mistake"


def _is_ours(failure: Event) -> bool:
    """Distri also raises within other nodes, as when a LoRA loader's file fits no layer."""
    # Every LoRA passes that one wrapper, also on its way to a stock model or a text encoder.
    frames = [frame for frame in failure["traceback"] if lora_warnings.__file__ not in frame]
    is_in_our_code = any(folder in frame for frame in frames for folder in _OUR_CODE)
    return is_in_our_code or is_our_class(failure["node_type"])


def _message_of(failure: Event) -> str:
    return failure["exception_message"].strip() or failure["exception_type"]


def _time_of(event: Event) -> float:
    return event.get("timestamp", 0) / 1000
