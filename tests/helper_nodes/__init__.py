"""Nodes for the tests: stand-ins for text encoders, and a window into the server."""

import sys

import comfy.controlnet
import comfy.model_management
import torch


def pack_session():
    return next(m for name, m in list(sys.modules.items()) if name.endswith(".nodes.host")).SESSION


def node(returns, output=False, **inputs):
    def wrap(function):
        members = {
            "INPUT_TYPES": classmethod(
                lambda _: {"required": {k: (v,) for k, v in inputs.items()}}
            ),
            "RETURN_TYPES": returns,
            "OUTPUT_NODE": output,
            "FUNCTION": "run",
            "run": staticmethod(function),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return wrap


NODE_CLASS_MAPPINGS = {}


@node(("CONDITIONING",), seed="INT", tokens="INT", width="INT", pooled="INT")
def SeededConditioning(seed, tokens, width, pooled):
    generator = torch.Generator().manual_seed(seed)
    context = torch.randn(1, tokens, width, generator=generator)
    extras = {"pooled_output": torch.randn(1, pooled, generator=generator)} if pooled else {}
    return ([[context, extras]],)


@node(("LATENT",), shape="STRING", nonce="INT")
def ZeroLatent(shape, nonce):
    """A new nonce makes ComfyUI sample again instead of answering from its cache."""
    return ({"samples": torch.zeros([int(size) for size in shape.split()])},)


@node(("CONTROL_NET",))
def EmptyControlNet():
    return (comfy.controlnet.ControlNet(torch.nn.Identity(), load_device=torch.device("cpu")),)


@node(("*",), text="STRING")
def AnyText(text):
    return (text,)


@node((), output=True, nonce="INT")
def WorkerState(nonce):
    session = pack_session()
    with session._lock:
        session._settle()
        held = [used["held"] for used in session._ask("memory").values()]
    state = {
        "pids": session.pids,
        "reports": session.reports,
        "loaded": [
            loaded.model_memory() for loaded in comfy.model_management.current_loaded_models
        ],
        "workers_hold": held,
    }
    return {"ui": {"state": [state]}}


@node((), output=True, model="MODEL")
def WeightAddresses(model):
    weights = list(model.model.diffusion_model.parameters())
    return {"ui": {"addresses": [weight.data_ptr() for weight in weights]}}


@node((), output=True, nonce="INT")
def ForgetLoadedModels(nonce):
    comfy.model_management.current_loaded_models.clear()
    return {"ui": {}}


@node((), output=True, nbytes="FLOAT", nonce="INT")
def AskForRoom(nbytes, nonce):
    """What loading a VAE does on a GPU, when `nbytes` more are needed than are free."""
    memory = comfy.model_management
    device = memory.get_torch_device()
    memory.free_memory(memory.get_free_memory(device) + nbytes, device)
    return {"ui": {}}
