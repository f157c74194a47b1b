"""Which code counts as a network's own, and which of it as replaced."""

import functools
import inspect
from unittest import mock

import pytest
import torch.nn.functional as F

import random_models
from families import FAMILIES
from parallel_core import nested
from workload import pack_module

pytestmark = pytest.mark.older


def code_of(network):
    seam = pack_module("parallel_core.comfyui.loader").seam_of(network)
    return pack_module("nodes.remote_model.model_code").ModelCode.of(network, seam)


def wrapping(owner, name):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(original)(lambda *a: original(*a)))


def test_no_stock_family_has_replaced_code():
    names = [name for name in FAMILIES if name.endswith("-small")]
    for name in (name for name in names if FAMILIES[name].is_in_comfyui()):
        code = code_of(random_models.build(name))
        assert not code.replaced and not code.replaced_constructors(), name


def test_a_wrapper_is_found_whether_it_comes_before_or_after_the_first_look():
    network = random_models.build("flux-small")
    import comfy.ldm.flux.math as math

    code = code_of(network)
    with wrapping(math, "apply_rope"), wrapping(F, "linear"):
        assert not code.is_current()
        for found in (code.read_anew(), code_of(network)):
            assert found.replaced.keys() == {(math, "apply_rope"), (F, "linear")}
    assert code.is_current()


def test_a_method_that_the_models_own_class_hides_does_not_count():
    plain, vace = map(random_models.build, ("wan-small", "wan-vace-small"))
    with wrapping(type(plain), "forward_orig"):
        assert code_of(plain).replaced and not code_of(vace).replaced


def test_a_librarys_function_in_the_place_of_torchs_counts():
    import einops

    network = random_models.build("wan-small")
    model_code = pack_module("nodes.remote_model.model_code")
    # Nothing is known of the time before this pack was imported.
    with mock.patch.object(F, "gelu", einops.repeat), mock.patch.dict(model_code._AT_IMPORT):
        model_code._AT_IMPORT.clear()
        assert code_of(network).replaced == {(F, "gelu"): einops.repeat}


def test_a_wrapper_without_names_leaves_the_signature_as_it_was():
    block = random_models.build("wan-small").blocks[0]
    names = list(inspect.signature(block.forward).parameters)
    with mock.patch.object(type(block), "forward", lambda self, *args, **kwargs: None):
        assert list(nested.signature_of(block).parameters) == names
