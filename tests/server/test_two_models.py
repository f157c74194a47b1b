"""Two models in one graph, as a base and its refiner or Wan 2.2's experts."""

import pytest

from support.processes import eventually
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE
from support.workflows import STOCK, offload, sequence, tp, workflow_of

WAN = workflow_of("wan-small")


def experts(server, *split):
    """The second model takes `split`, where the first has our nodes at all."""
    file = server.file("wan-small", name="low-noise", seed=1)

    def sample(graph, inputs):
        ours = any(node["class_type"].startswith("Distri") for node in graph.nodes.values())
        if ours and not TELLS_FILES:
            second = graph.add("DistriLoadModel", model_name=file, weight_dtype="default")
        else:
            second = graph.add("UNETLoader", unet_name=file.split("/")[1], weight_dtype="default")
        for node, settings in split * ours:
            second = graph.add(node, model=second, **settings)
        shared = {name: value for name, value in inputs.items() if name not in ("seed", "denoise")}
        for model, step, way in ((inputs["model"], 0, "enable"), (second, 1, "disable")):
            stage = {"start_at_step": step, "end_at_step": step + 1, "noise_seed": 7}
            stage |= {"add_noise": way, "return_with_leftover_noise": way, "model": model}
            shared["latent_image"] = graph.add("KSamplerAdvanced", **shared | stage)
        return graph.add("WorkersAfter", latent=shared["latent_image"])

    return WAN.but(custom=sample)


def second_run(server, workflow, *split):
    """What the log says of it, and the bytes that rank 0 then holds for each model."""
    expected = server.stock(workflow)
    server.sample(workflow, STOCK, *split)
    logged = len(server.log())
    outputs = server.run(server.graph(workflow, [STOCK, *split]))
    assert server.saved(outputs).allclose(expected, atol=TOLERANCE * expected.abs().max())
    return server.log()[logged:], outputs["held"][-2:]


@pytest.mark.parametrize(
    "split",
    [
        pytest.param([sequence(2)], marks=pytest.mark.older),
        pytest.param([tp(3)], marks=pytest.mark.full),
        pytest.param([offload(0)], marks=pytest.mark.full),
    ],
    ids=["same plan", "other ranks", "one streams"],
)
def test_both_stay_when_both_fit_and_free_releases_both(server, split):
    log, held = second_run(server, experts(server, *split), sequence(2))
    assert "opened" not in log and "unloading" not in log and "stream to" not in log
    assert len(held) == 2 and min(held) > 15e6
    server.request("/free", {"unload_models": True})
    eventually(lambda: not any(server.state()["workers_hold"]))


@pytest.mark.quick
def test_they_take_turns_when_only_one_fits(server, limit):
    limit(80e6)
    log, held = second_run(server, experts(server, sequence(2)), sequence(2))
    assert log.count("unloading") == 2
    assert "opened" not in log and "does not fit" not in log
    assert held[0] == 0 and 50e6 < held[1] < 80e6
