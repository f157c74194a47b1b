"""ComfyUI's own ControlNets and adapters, small and with seeded weights."""

import logging

import comfy.cldm.cldm
import comfy.cldm.dit_embedder
import comfy.cldm.mmdit
import comfy.controlnet
import comfy.gligen
import comfy.ldm.flux.controlnet
import comfy.ldm.qwen_image.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.t2i_adapter.adapter
import folder_paths
import torch

from .basics import node

CPU, DEVICE = torch.device("cpu"), comfy.model_management.get_torch_device()


def _give_weights(linear):
    """Under dynamic VRAM, as on a GPU, a linear has no parameters until a file is loaded."""
    linear.weight = torch.nn.Parameter(torch.empty(linear.out_features, linear.in_features))
    if linear.comfy_need_lazy_init_bias:
        linear.bias = torch.nn.Parameter(torch.empty(linear.out_features))


def seeded(module, seed):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight is None:
            _give_weights(layer)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.data = values * weight[0].numel() ** -0.5
        else:
            weight.data = 0.1 * values + (0.1 if name.endswith("bias") else 1)
    return module.eval()


class _Adapter(comfy.t2i_adapter.adapter.Adapter):
    def forward(self, image):
        """The small UNet has one block at each level, and not two."""
        found = super().forward(image)
        maps = [m for m in (*found.get("middle", ()), *found["input"]) if m is not None]
        maps.sort(key=torch.numel)
        maps[-1] = maps[-1][:, :, self.missing_rows :]
        return {"input": [entry for m in maps for entry in (m, None)]}


@node(("MODEL",), model="MODEL")
def ReadWeights(model):
    """Read the model's weights in the host, as DiffControlNetLoader does."""
    comfy.model_management.load_models_gpu([model])
    model.model_state_dict()
    return (model,)


@node(("CONTROL_NET",), model="MODEL", kind="STRING", seed="INT")
def RandomControl(model, kind, seed):
    config = model.model.model_config.unet_config | {"dtype": torch.float32}
    if kind.startswith("t2i"):
        adapter = _Adapter([320] * 4, 1, 192, 1, True, False, xl=False)
        # Stock ComfyUI leaves out a residual that is too short.
        adapter.missing_rows = kind == "t2i, short"
        return (comfy.controlnet.T2IAdapter(seeded(adapter, seed), 3, 8, "nearest-exact"),)
    if kind == "flux":
        network = comfy.ldm.flux.controlnet.ControlNetFlux(
            operations=comfy.ops.disable_weight_init, **config
        )
        extras = {"load_device": DEVICE, "extra_conds": ["y", "guidance"]}
        return (comfy.controlnet.ControlNet(seeded(network, seed), **extras),)
    # This ControlNet takes the model's own patch embedding.
    if kind == "sd35":
        sizes = (None, 2, 16, 64, 4, 2048, 2, 4, False, CPU, torch.float32)
        network = comfy.cldm.dit_embedder.ControlNetEmbedder(
            *sizes, operations=comfy.ops.disable_weight_init
        )
        control = comfy.controlnet.ControlNetSD35(
            seeded(network, seed), compression_ratio=1, load_device=DEVICE
        )
        # This stands in for the VAE that encodes the hint.
        control.preprocess_image = lambda image: image.repeat(1, 6, 1, 1)[:, :16]
        return (control,)
    del config["out_channels"]
    if kind.startswith("union"):
        config["union_controlnet_num_control_type"] = 6
    network = seeded(comfy.cldm.cldm.ControlNet(hint_channels=3, **config), seed)
    # A Control-LoRA takes all its other weights from the model.
    if kind == "lora":
        own = ("input_hint_block", "zero_convs", "middle_block_out")
        weights = {name: w for name, w in network.state_dict().items() if name.startswith(own)}
        return (comfy.controlnet.ControlLora(weights),)
    control = comfy.controlnet.ControlNet(network, kind == "shuffle", load_device=DEVICE)
    if kind.startswith("union, "):
        control.set_extra_arg("control_type", [1 if kind.endswith("depth") else 6])
    return (control,)


@node(("MODEL",), model="MODEL")
def HalfControl(model):
    """Reads the residuals on their way to the model, as tiling packs do."""

    def wrapper(apply_model, call):
        halved = {name: [r / 2 for r in row] for name, row in call["c"]["control"].items()}
        return apply_model(call["input"], call["timestep"], **call["c"] | {"control": halved})

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("CONDITIONING",), conditioning="CONDITIONING")
def LogsEncoding(conditioning):
    logging.info("encoding a prompt")
    return (conditioning,)


@node(("CONDITIONING",), conditioning="CONDITIONING")
def WithGligen(conditioning):
    layers = [comfy.gligen.GatedSelfAttentionDense(320, 768, 8, 40) for _ in range(10)]
    gligen = seeded(comfy.gligen.Gligen(layers, comfy.gligen.PositionNet(768, 768), 768), 1)
    box = (torch.ones(1, 768), 10, 3, 12, 1)
    entry = ("position", comfy.model_patcher.ModelPatcher(gligen, DEVICE, CPU), [box])
    return ([[context, options | {"gligen": entry}] for context, options in conditioning],)


@node(("IMAGE", "MASK", "LATENT"), shape="STRING")
def RandomPicture(shape):
    """Make a seeded image, mask and latent that go with a latent of `shape`."""
    generator, sizes = torch.Generator().manual_seed(3), [int(size) for size in shape.split()]
    image = torch.rand(1, 8 * sizes[-2], 8 * sizes[-1], 3, generator=generator)
    mask = (torch.rand(1, *sizes[-2:], generator=generator) > 0.4).float()
    return image, mask, {"samples": torch.randn(sizes, generator=generator)}


class _StandInVae:
    """Encodes a picture as its means over squares of 8 pixels, mixed to 16 channels."""

    def __init__(self, has_frames):
        self._has_frames = has_frames

    def spacial_compression_encode(self):
        return 8

    def encode(self, pixels):
        mixing = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
        latent = torch.nn.functional.avg_pool2d((pixels.cpu() @ mixing).movedim(-1, 1), 8)
        latent = 20 * (latent - latent.mean((2, 3), keepdim=True))
        return latent[:, :, None] if self._has_frames else latent


@node(("VAE",), has_frames="BOOLEAN")
def StandInVae(has_frames):
    return (_StandInVae(has_frames),)


@node(("CONTROL_NET",), name="STRING", dtype="STRING")
def LoadControlNetAs(name, dtype):
    """Load a ControlNet in another dtype, as ComfyUI does by itself with an fp8 file on a GPU."""
    path = folder_paths.get_full_path("controlnet", name)
    options = {"dtype": getattr(torch, dtype)}
    control = comfy.controlnet.load_controlnet(path, model_options=options)
    # The loader builds five blocks for any Fun ControlNet, and the tests' file has only one.
    del getattr(control.control_model, "control_blocks", [])[1:]
    return (control,)


class AdvancedControlNet(comfy.controlnet.ControlNet):
    """Another pack's subclass, which weighs its residuals and those of the chain before it."""

    def control_merge(self, control, control_prev, output_dtype):
        merged = super().control_merge(control, control_prev, output_dtype)
        return {name: [r * 0.8**i for i, r in enumerate(row)] for name, row in merged.items()}

    def copy(self):
        copy = super().copy()
        copy.__class__ = AdvancedControlNet
        return copy


@node(("CONTROL_NET",), control_net="CONTROL_NET")
def AsAdvancedControlNet(control_net):
    copy = control_net.copy()
    copy.__class__ = AdvancedControlNet
    return (copy,)


_stock_merge = comfy.controlnet.ControlBase.control_merge


def _logged_merge(*args, **kwargs):
    """Residuals come here only from a network that has run in this process, the host.

    To log in the network's forward would replace its code, and that keeps it from the workers.
    """
    logging.info("the host ran a ControlNet")
    return _stock_merge(*args, **kwargs)


comfy.controlnet.ControlBase.control_merge = _logged_merge
