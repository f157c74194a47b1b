"""A node that shows where each call of a comparison runs, and can hold or break it there."""

import gc
import random
import sys
import time

import comfy.model_management
import comfy.patcher_extension
import numpy as np
import torch
from aiohttp import web
from server import PromptServer

from .basics import node, pack_session

_server = PromptServer.instance
_calls = []
# Each order names the place where it acts: "run", or a comparison's side, "stock" or "plan".
_orders = {}
_ERRORS = {"memory": torch.cuda.OutOfMemoryError, "bug": lambda: KeyError("<b>no such layer</b>")}


@_server.routes.post("/testing/watched")
async def give_orders(request):
    """Take `hold`, `memory` and `bug` in place of the earlier orders, and list calls afresh."""
    _orders.clear()
    _orders.update(await request.json())
    calls, _calls[:] = _calls[:], []
    return web.json_response(calls)


@_server.routes.get("/testing/watched")
async def list_calls(_):
    return web.json_response(_calls)


@_server.routes.get("/testing/living_models")
async def count_models(_):
    """Count Distri's models that are alive. No collection comes first, so a cycle counts too."""
    kinds = (type(value).__name__ for value in gc.get_objects())
    return web.json_response(sum(kind == "RemoteDenoiser" for kind in kinds))


def forget_comparison():
    pack = sys.modules[type(pack_session()).__module__.partition(".parallel_core")[0]]
    pack._comparer._comparison = None
    _orders.clear()
    _calls.clear()


def _watch(executor, *args, **kwargs):
    session, remote = pack_session(), executor.class_obj.distri_remote
    place = "run"
    if session.status.is_aside:
        place = "stock" if remote.fallback.is_in_comfyui else "plan"
    call = {"place": place, "threads": torch.get_num_threads(), "held": session.held_on("cpu")}
    _calls.append(call)
    while _orders.get("hold") == place and not comfy.model_management.processing_interrupted():
        time.sleep(0.02)
    for name, error in _ERRORS.items():
        if _orders.get(name) == place:
            raise error()
    rounds = session.rounds
    output = executor(*args, **kwargs)
    call["round_trips"] = session.rounds - rounds
    return output


@node(("MODEL",), model="MODEL")
def Watched(model):
    model = model.clone()
    model.add_wrapper(comfy.patcher_extension.WrappersMP.APPLY_MODEL, _watch)
    return (model,)


@node(("MODEL",), model="MODEL", nonce="INT")
def Restless(model, nonce):
    """Depend on every global generator, and on a count that outlasts the run, as packs do."""
    count, history = 0, {"sigmas": []}

    def disturb(args):
        nonlocal count
        count += 1
        history["sigmas"].append(args["sigma"])
        drawn = random.random() + np.random.rand() + torch.rand(()).item()
        return args["denoised"] + 0.1 * (drawn + count + len(history["sigmas"]))

    model = model.clone()
    model.set_model_sampler_post_cfg_function(disturb)
    return (model,)


@node((), output=True, nonce="INT")
def SeedEverything(nonce):
    random.seed(1)
    np.random.seed(2)
    return {"ui": {}}


@node((), output=True, nonce="INT")
def DrawEverything(nonce):
    return {"ui": {"drawn": [random.random(), np.random.rand(), torch.rand(()).item()]}}
