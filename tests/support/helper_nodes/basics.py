"""Stand-ins for text encoders, and a window into the server."""

import copy
import gc
import json
import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import comfy.model_management
import torch


def pack_session():
    return (
        next(
            m for name, m in list(sys.modules.items()) if name.endswith(".nodes.remote_model.host")
        )
        .current_host()
        .session
    )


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


class _AnyType(str):
    def __ne__(self, other):
        return False


ANY = _AnyType("*")
NODE_CLASS_MAPPINGS = {}


@node(("CONDITIONING",), seed="INT", tokens="INT", width="INT", pooled="INT")
def SeededConditioning(seed, tokens, width, pooled):
    generator = torch.Generator().manual_seed(seed)
    context = torch.randn(1, tokens, width, generator=generator)
    # ComfyUI's encoders always give this key, and its older Chroma reads it.
    extras = {"pooled_output": torch.randn(1, pooled, generator=generator) if pooled else None}
    return ([[context, extras]],)


@node(("LATENT",), shape="STRING", nonce="INT")
def ZeroLatent(shape, nonce):
    """A new nonce makes ComfyUI sample again instead of answering from its cache."""
    return ({"samples": torch.zeros([int(size) for size in shape.split()])},)


def _extra(value):
    """`{"random": shape}`, `{"ones": [ones, length]}` and `{"vision": shape}` become tensors.

    So does `{"long": values}`. Any other dict stays one, with its values converted.
    """
    if isinstance(value, list):
        return list(map(_extra, value))
    if not isinstance(value, dict):
        return value
    if not value.keys() & {"random", "ones", "vision", "long"}:
        return {key: _extra(item) for key, item in value.items()}
    ((kind, shape),) = value.items()
    if kind == "long":
        return torch.tensor(shape)
    if kind == "ones":
        return (torch.arange(shape[1]) < shape[0]).long()[None]
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    if kind == "vision":
        return SimpleNamespace(last_hidden_state=tensor, penultimate_hidden_states=tensor)
    return tensor


@node(("CONDITIONING",), conditioning="CONDITIONING", extras="STRING")
def WithExtras(conditioning, extras):
    """Add to a prompt what text encoders, VAEs and vision models would."""
    added = {name: _extra(value) for name, value in json.loads(extras).items()}
    return ([[context, options | added] for context, options in conditioning],)


@node(("LATENT",), latent="LATENT")
def KeepFirstFrame(latent):
    mask = torch.ones_like(latent["samples"][:, :1])
    mask[:, :, 0] = 0
    return ({"samples": latent["samples"] + 0.5, "noise_mask": mask},)


@node(
    ("CONDITIONING", "CONDITIONING", "LATENT"),
    positive="CONDITIONING",
    negative="CONDITIONING",
    latent="LATENT",
    strength="FLOAT",
)
def SeededLTXVGuide(positive, negative, latent, strength):
    """Run the stock LTXVAddGuide, with a VAE that encodes any image to one seeded frame."""
    _, channels, _, height, width = latent["samples"].shape
    frame = _extra({"random": [1, channels, 1, height, width]})
    vae = SimpleNamespace(downscale_index_formula=(8, 32, 32), encode=lambda _: frame)
    image = torch.zeros(1, 32, 32, 3)
    stock = sys.modules["nodes"].NODE_CLASS_MAPPINGS["LTXVAddGuide"]
    return stock.execute(positive, negative, vae, latent, image, 8, strength).result


def _distances(length):
    return (torch.arange(length)[:, None] - torch.arange(length)).abs()


@node(("MODEL",), model="MODEL", locked="BOOLEAN")
def NearbyAttention(model, locked):
    """Override attention as another pack would, with code that needs all tokens in order."""
    lock = threading.Lock() if locked else None

    def override(kernel, query, key, value, heads, mask=None, **options):
        assert not lock and "sigmas" in options["transformer_options"]
        return kernel(query, key, value, heads, mask=-0.3 * _distances(query.shape[2]), **options)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return (model,)


@node((ANY,), text="STRING")
def AnyText(text):
    return (text,)


@node((), output=True, nonce="INT")
def WorkerState(nonce):
    session = pack_session()
    with session._lock:
        session._wait_until_idle()
        held = []
        if pool := session.worker_group.pool:

            def ask(name, **arguments):
                message = sys.modules[type(pool).__module__].Request(name, arguments)
                return pool.ask(dict.fromkeys(session.worker_group.ranks, message)).values()

            held = [used["held"] + used["others"] for used in ask("memory", model=None)]
            if pool.devices[0] != "cpu":  # There graphs and buffers count too.
                held = [gpu["reserved"] for gpu in ask("gpu_memory")]
    state = {
        "pids": session.pids,
        "reports": session.reports,
        "rounds": session.rounds,
        "loaded": [
            loaded.model_memory() for loaded in comfy.model_management.current_loaded_models
        ],
        "workers_hold": held,
    }
    return {"ui": {"state": [state]}}


@node(("LATENT",), output=True, latent="LATENT")
def WorkersAfter(latent):
    placements = pack_session()._placements.values()
    held = [placement.memory.get(0, {"held": 0})["held"] for placement in placements]
    return {"ui": {"held": held}, "result": (latent,)}


@node(("LATENT",), output=True, latent="LATENT")
def ReportsAfter(latent):
    return {"ui": {"reports": pack_session().reports}, "result": (latent,)}


@node((), output=True, model="MODEL")
def WeightAddresses(model):
    weights = list(model.model.diffusion_model.parameters())
    return {"ui": {"addresses": [weight.data_ptr() for weight in weights]}}


@node((), output=True, model="MODEL")
def LoseClonesAtOnce(model):
    """Free a model's clones in one collection, as when a failed prompt's traceback held them."""
    cycle = [model.clone().clone()]
    comfy.model_management.load_models_gpu(cycle)
    cycle.append(cycle)
    del cycle
    gc.collect()
    listed = comfy.model_management.current_loaded_models
    return {"ui": {"lost": [e.is_dead() for e in listed if e.real_model() is model.model]}}


@node((), output=True, nonce="INT")
def ForgetLoadedModels(nonce):
    comfy.model_management.current_loaded_models.clear()
    return {"ui": {}}


@node((), output=True, nbytes="FLOAT", nonce="INT")
def AskForRoom(nbytes, nonce):
    """Ask for `nbytes` more than are free, as loading a VAE does on a GPU."""
    memory = comfy.model_management
    device = memory.get_torch_device()
    memory.free_memory(memory.get_free_memory(device) + nbytes, device)
    return {"ui": {}}


@node((), output=True, nbytes="FLOAT", nonce="INT")
def AskOursForRoom(nbytes, nonce):
    """Ask only our models for `nbytes`, so that other programs and models change nothing."""
    for loaded in comfy.model_management.current_loaded_models:
        if hasattr(loaded.model, "remote") and loaded.model.loaded_size():
            assert not loaded.model_unload(nbytes)
    return {"ui": {}}


@node(("MODEL",), model="MODEL", tokens="INT", width="INT")
def WithResiduals(model, tokens, width):
    """Add residuals as a transformer's ControlNet does, with one tensor for several blocks."""

    def wrapper(apply_model, args):
        seed = torch.Generator().manual_seed(int(1000 * args["timestep"][0]))
        first, second = torch.randn(2, len(args["input"]), tokens, width, generator=seed)
        control = {"input": [first, first], "output": [second, second]}
        return apply_model(args["input"], args["timestep"], **args["c"] | {"control": control})

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("LATENT",), latent="LATENT")
def UnloadAll(latent):
    comfy.model_management.unload_all_models()
    return (latent,)


@node(("MODEL",), model="MODEL")
def SmallSteps(model):
    """A random model's steps have nothing in common. This makes them alike, as a real one's are."""

    def slowed(forward, x, timestep, *args, **kwargs):
        if "a_timestep" in kwargs:
            kwargs["a_timestep"] = 0.002 * kwargs["a_timestep"]
        output = forward(x, 0.002 * timestep, *args, **kwargs)
        return [0.1 * part for part in output] if isinstance(output, list) else 0.1 * output

    model = model.clone()
    model.add_wrapper_with_key("diffusion_model", "small steps", slowed)
    return (model,)


@node(("MODEL",), model="MODEL")
def RestlessNegative(model):
    """Under the negative prompt the last picture leaps at every step."""

    def leaping(forward, x, timestep, context, y, guidance, references, control, options, **more):
        prompts = torch.tensor(options["cond_or_uncond"])
        is_last = torch.eye(len(x) // len(prompts))[-1]
        negative = torch.outer(prompts, is_last).view(-1, 1, 1, 1)
        seed = torch.Generator().manual_seed(int(1000 * options["sigmas"][0]))
        x = x + negative * torch.randn(x.shape[1:], generator=seed)
        return forward(x, timestep, context, y, guidance, references, control, options, **more)

    model = model.clone()
    model.add_wrapper_with_key("diffusion_model", "restless", leaping)
    return (model,)


@node(("MODEL",), model="MODEL", path="STRING")
def TouchAtEachCall(model, path):
    def wrapper(apply_model, args):
        open(path, "w").close()
        return apply_model(args["input"], args["timestep"], **args["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("MODEL",), model="MODEL", pid="INT", name="STRING")
def SignalAfterACall(model, pid, name):
    def wrapper(apply_model, args):
        output = apply_model(args["input"], args["timestep"], **args["c"])
        os.kill(pid, signal.Signals[name])
        time.sleep(1)
        return output

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("LATENT",), output=True, latent="LATENT")
def LoadedAfter(latent):
    patchers = filter(None, comfy.model_management.loaded_models())
    kinds = [type(p if hasattr(p, "remote") else p.model).__name__ for p in patchers]
    return {"ui": {"loaded": kinds}, "result": (latent,)}


@node(("LATENT",), shape="STRING")
def RandomLatent(shape):
    sizes = [int(size) for size in shape.split()]
    return ({"samples": torch.randn(sizes, generator=torch.Generator().manual_seed(0))},)


@node(("LATENT",), image="IMAGE")
def AsLatent(image):
    """Pass an image off as a latent, so that it is saved with all its digits."""
    return ({"samples": image.contiguous()},)


@node(("VAE",), vae="VAE")
def WithAVAEHook(vae):
    vae = copy.copy(vae)
    vae.first_stage_model = copy.deepcopy(vae.first_stage_model)
    vae.first_stage_model.decoder.register_forward_hook(lambda *_: None)
    return (vae,)


@node(("VAE",), vae="VAE")
def WithOtherVAENoise(vae):
    vae = copy.copy(vae)
    vae.first_stage_model = copy.deepcopy(vae.first_stage_model)
    vae.first_stage_model.decode_noise_scale = 0.5
    return (vae,)


@node(("LATENT",), samples="LATENT", vae="VAE", nonce="STRING")
def AsIfSampled(samples, vae, nonce):
    """Seed torch as a sampler does. It waits for the VAE, whose loading draws numbers too."""
    torch.manual_seed(7)
    return (samples,)
