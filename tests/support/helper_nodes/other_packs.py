"""Does to ComfyUI's queue, history and log what other packs do, beside our own wrappers."""

import logging
import sys

import execution
from aiohttp import web
from server import PromptServer

from .basics import node, pack_session

_server = PromptServer.instance
_flags_read = []


@_server.routes.post("/testing/wrap_get_flags")
async def wrap_get_flags(_):
    """Wrap the class's method for one call, as a pack that loads after ours would for good."""
    stock = execution.PromptQueue.get_flags

    def get_flags(queue, reset=True):
        execution.PromptQueue.get_flags = stock
        _flags_read.append(reset)
        return stock(queue, reset)

    execution.PromptQueue.get_flags = get_flags
    _flags_read.clear()
    _server.prompt_queue.get_flags(reset=False)
    execution.PromptQueue.get_flags = stock
    return web.json_response(_flags_read)


@_server.routes.post("/testing/history_entry")
async def add_history_entry(request):
    with _server.prompt_queue.mutex:
        _server.prompt_queue.history["another pack's"] = await request.json()
    return web.json_response(None)


@_server.routes.get("/testing/recorded_guider")
async def list_recorded_guider(_):
    """List the attributes of the guider that is kept for a comparison, if one is."""
    pack = sys.modules[type(pack_session()).__module__.partition(".parallel_core")[0]]
    recording = pack._host.recorder.last
    return web.json_response(recording and [*vars(recording.owner)])


@node(("MODEL",), model="MODEL")
def LogsFaultyMessage(model):
    def after_cfg(args):
        logging.warning("A pack has %(count)d faults", {"other": 1})
        return args["denoised"]

    model = model.clone()
    model.set_model_sampler_post_cfg_function(after_cfg)
    return (model,)


@node(("MODEL",), model="MODEL")
def WarnsInComparison(model):
    def after_cfg(args):
        if pack_session().status.is_aside:
            logging.getLogger("distri").warning("Distri: only the repeat has met this")
        return args["denoised"]

    model = model.clone()
    model.set_model_sampler_post_cfg_function(after_cfg)
    return (model,)


@node(("LATENT",), latent="LATENT")
def DistributedElsewhere(latent):
    """Its name begins as those of our nodes do."""
    return (latent,)
