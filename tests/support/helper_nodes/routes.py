"""Routes for the tests. Unlike a node, a route leaves ComfyUI's cache and history as they are."""

import asyncio
import platform
import threading

import torch
from aiohttp import web
from server import PromptServer

from .basics import pack_session

_server = PromptServer.instance
_queue = _server.prompt_queue
_stock_task_done = _queue.task_done
_a_prompt_ended = threading.Condition()


@_server.routes.get("/testing/server")
async def describe_server(_):
    """List the routes, and the facts by which `measured.json` recognises this machine."""
    routes = [f"{route.method} {route.path}" for route in _server.routes if hasattr(route, "path")]
    machine = {
        "host": platform.node(),
        "threads": f"{torch.get_num_threads()} threads",
        "torch": torch.__version__,
    }
    return web.json_response({"routes": routes, "machine": machine})


@_server.routes.get("/testing/wait/{prompt_id}")
async def wait_for_prompt(request):
    """Answer true as soon as the prompt has ended, or false after a second."""

    def wait():
        with _a_prompt_ended:
            prompt_id = request.match_info["prompt_id"]
            return _a_prompt_ended.wait_for(lambda: prompt_id in _queue.history, timeout=1)

    return web.json_response(await asyncio.to_thread(wait))


def _announcing_task_done(*args, **kwargs):
    _stock_task_done(*args, **kwargs)
    with _a_prompt_ended:
        _a_prompt_ended.notify_all()


def _forget_reports(request):
    """Keep a prompt that never reaches the workers from showing the previous run's reports."""
    if any(node.get("class_type") == "ReportsAfter" for node in request["prompt"].values()):
        pack_session().reports = []
    return request


_queue.task_done = _announcing_task_done
_server.add_on_prompt_handler(_forget_reports)
