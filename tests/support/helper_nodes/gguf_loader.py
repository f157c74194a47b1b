"""A loader that builds what ComfyUI-GGUF's does: a patcher, layers and tensors of its own classes.

It records no file, and dequantises with the `gguf` package at each use.
"""

import warnings

import comfy.lora
import comfy.ops
import comfy.sd
import folder_paths
import gguf
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from .basics import node


class _Packed(torch.Tensor):
    """A file's bytes, which claim the shape of their values."""

    @property
    def shape(self):
        return getattr(self, "tensor_shape", self.size())

    def detach(self):
        return self


def _values(layer, name, dtype):
    tensor = getattr(layer, name)
    if tensor is None:
        return None
    values = tensor.as_subclass(torch.Tensor)
    if values.dtype == torch.uint8:
        values = torch.tensor(gguf.dequantize(values.numpy(), tensor.tensor_type))
    values = values.reshape(tensor.shape).to(dtype, copy=True)
    return comfy.lora.calculate_weight(layer.loras.get(name, []), values, name)


class _Layer(nn.Module):
    dequant_dtype = patch_dtype = None

    def _load_from_state_dict(self, weights, prefix, *_):
        self.loras = {}
        for name in ("weight", "bias"):
            if prefix + name in weights:
                setattr(self, name, nn.Parameter(weights[prefix + name], requires_grad=False))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        """Give sizes without values, and one key that names no weight, as the pack does."""
        for name, weight in self.named_parameters():
            destination[prefix + name] = torch.empty_like(weight, device="meta")
        destination[f"{prefix}temp.weight"] = torch.empty(1, device="meta")

    def weights_for(self, x):
        return [_values(self, name, x.dtype) for name in ("weight", "bias")]


class _Operations(comfy.ops.manual_cast):
    class Linear(_Layer, comfy.ops.manual_cast.Linear):
        def forward_comfy_cast_weights(self, x):
            return nn.functional.linear(x, *self.weights_for(x))

    class Conv2d(_Layer, comfy.ops.manual_cast.Conv2d):
        def forward_comfy_cast_weights(self, x):
            return self._conv_forward(x, *self.weights_for(x))


class GGUFModelPatcher(ModelPatcher):
    def patch_weight_to_device(self, key, *args, **kwargs):
        path, _, name = key.rpartition(".")
        layer = self.model.get_submodule(path)
        if isinstance(layer, _Layer):
            layer.loras[name] = self.patches.get(key, [])
        else:
            super().patch_weight_to_device(key, *args, **kwargs)


def _tensors(path):
    reader = gguf.GGUFReader(path)
    for stored in reader.tensors:
        with warnings.catch_warnings(action="ignore"):  # The mapping is read-only.
            tensor = torch.from_numpy(stored.data)
        field = reader.get_field(f"comfy.gguf.orig_shape.{stored.name}")
        shape = field.contents() if field else stored.shape[::-1].tolist()
        if len(shape) in (2, 4):
            tensor = tensor.as_subclass(_Packed)
            tensor.tensor_type, tensor.tensor_shape = stored.tensor_type, torch.Size(shape)
        yield stored.name, tensor


@node(("MODEL",), stem="STRING", suffix="STRING", dequant_dtype="STRING")
def PackGgufLoader(stem, suffix, dequant_dtype):
    """The file's name is `stem` and `suffix`, so a test can keep it out of the workflow."""
    _Operations.Linear.dequant_dtype = getattr(torch, dequant_dtype, None)
    path = folder_paths.get_full_path("diffusion_models", stem + suffix)
    options = {"custom_operations": _Operations()}
    stock = comfy.sd.load_diffusion_model_state_dict(dict(_tensors(path)), options)
    model = GGUFModelPatcher(stock.model, stock.load_device, stock.offload_device)
    model.patch_on_device = True
    return (model,)
