"""A refusal names the node to bypass by its title in the workflow, or else its pack."""

import pytest

from comfy_server import PromptFailed
from support.workflows import LAST, STOCK, Workflow, patch

pytestmark = pytest.mark.keeps_models
SD15 = Workflow(shape=(1, 4, 17, 3), sampler=(("steps", 1),))


def refusal(server, titles, split=(), beside=None):
    """Run the nodes of `titles` in a chain, and return the error. `beside` is on a dead branch."""

    def chain(graph, model):
        if beside:
            graph.nodes[graph.add(beside, model=model)[0]]["_meta"] = {"title": "Unused"}
        for node, title in titles.items():
            inputs = {"scale": 0.5, "blur_sigma": 2.0} if node == "SelfAttentionGuidance" else {}
            model = graph.add(node, model=model, **inputs)
            graph.nodes[model[0]]["_meta"] = {"title": title}
        return model

    with pytest.raises(PromptFailed) as failure:
        server.sample(SD15.but(model=chain), *split, patch(2))
    return str(failure.value)


@pytest.mark.older
def test_only_the_node_that_made_the_patch_is_named(server):
    titles = {"SameBaseWithoutNoise": "Innocent", "NoiseByHelpers": "Körnung <b>{0}%s\n 粒"}
    message = refusal(server, titles, beside="NoiseByHelpers")
    assert 'model patch of "Körnung <b>{0}%s 粒" (NoiseByHelpers #6): it' in message
    assert "Innocent" not in message and "Unused" not in message


@pytest.mark.full
def test_a_stock_node_is_named_by_its_title(server):
    message = refusal(server, {"SelfAttentionGuidance": "Sharper"})
    assert '"Sharper" (SelfAttentionGuidance #4)' in message


def test_the_pack_is_named_if_no_node_leads_to_the_patch(server):
    assert "model patch of the pack helper_nodes: it" in refusal(server, {"NoiseByLookup": "Mine"})


def test_a_node_before_ours_is_found_by_the_method_that_it_calls(server):
    message = refusal(server, {"PatchOfTorchAlone": "Squash"}, [STOCK, LAST])
    assert 'weight wrappers of "Squash" (PatchOfTorchAlone #2)' in message


@pytest.mark.parametrize("title", [None, " ", 7])
def test_without_a_title_the_class_is_named(server, title):
    assert "wrappers of PatchOfTorchAlone. " in refusal(server, {"PatchOfTorchAlone": title})


def test_a_long_title_is_cut(server):
    message = refusal(server, {"PatchOfTorchAlone": "粒" * 5000})
    assert f'"{"粒" * 80}..." (PatchOfTorchAlone #4)' in message
