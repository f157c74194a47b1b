"""Routes for the tests. Unlike a node, a route leaves ComfyUI's cache and history as they are."""

import platform

import torch
from aiohttp import web

from server import PromptServer

from .basics import pack_session

_server = PromptServer.instance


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


def _forget_reports(request):
    """Keep a prompt that never reaches the workers from showing the previous run's reports."""
    if any(node.get("class_type") == "ReportsAfter" for node in request["prompt"].values()):
        pack_session().reports = []
    return request


_server.add_on_prompt_handler(_forget_reports)
