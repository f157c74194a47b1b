"""What the panel says of real runs and their outcomes, in ComfyUI's own frontend."""

import os
import re

import pytest

from comfy_server import PromptFailed
from support.browser import MARKUP
from support.comparing import order
from support.features import TRANSFORMER
from support.templates import ids_of
from support.workflows import (
    CFG,
    FALLS_BACK,
    STOCK,
    Workflow,
    auto,
    batch,
    cache,
    patch,
    sequence,
    workflow_of,
)

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect

WAN = workflow_of("wan-small")


def test_a_prompt_with_the_node_bypassed_did_not_use_distri(page, server):
    graph = server.graph(WAN, [STOCK, sequence(2)], reports=False)
    page.open_graph(graph)
    server.wait(page.run())
    expect(page.part("run")).to_contain_text(re.compile("Last run.*2 CPU workers share each pic"))
    expect(page.part("run").locator(".distri-outcome")).to_contain_text("Finished 2 steps")
    page.check_look()

    page.toggle_bypass(*ids_of(graph.nodes, "Distri"))
    server.wait(page.run())
    expect(page.part("headline")).to_have_text(["The last prompt did not use Distri"])
    expect(page.part("run")).to_have_count(0)
    expect(page.lines).to_have_count(0)
    expect(page.part("runs").locator("li")).to_contain_text(["Ulysses 2"])
    page.check_look()


def test_a_long_run_shows_its_step_and_where_it_was_cancelled(page, server, hold):
    def held(graph, model):
        return graph.add("HoldsInStep", model=model, step=7, path=str(hold))

    workflow = WAN.but(model=held, sampler=(("steps", 200),))
    page.open_graph(server.graph(workflow, [sequence(2)], reports=False))
    hold.touch()
    page.run()
    expect(page.part("outcome")).to_have_text(["At step 7 of 200"] * 2)
    expect(page.panel.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "4")
    expect(page.part("state")).to_have_text(["sampling"] * 2)
    page.check_look()

    page.page.get_by_role("button", name="Cancel current run").click()
    expect(page.part("outcome")).to_have_text(["Cancelled at step 7 of 200"] * 2)
    expect(page.panel.locator("[role=progressbar], .distri-error")).to_have_count(0)
    page.check_look()


def test_a_mended_mistake_leaves_its_error_only_in_the_list(page, server):
    graph = server.graph(WAN, [sequence(2), cache("teacache", -0.5)], reports=False)
    page.open_graph(graph)
    with pytest.raises(PromptFailed):
        server.wait(page.run())
    expect(page.part("run")).to_contain_text("Failed before the first step")
    expect(page.part("error").filter(visible=True)).to_contain_text(["threshold is -0.5"])
    page.check_look()

    page.set_input(*ids_of(graph.nodes, "FeatureCache"), "threshold", 0)
    server.wait(page.run())
    good, failed = (page.part("runs").locator("li").nth(index) for index in (0, 1))
    expect(good).to_contain_text("Finished 2 steps")
    expect(page.part("error").filter(visible=True)).to_have_count(0)
    expect(failed).to_contain_text("Failed before the first step")
    failed.get_by_text("Error", exact=True).click()
    expect(page.part("error").filter(visible=True)).to_contain_text(["threshold is -0.5"])
    page.check_look()


def test_a_run_that_was_cancelled_before_any_work_claims_no_gain(front, server):
    workflow = WAN.but(model=lambda graph, model: graph.add("Watched", model=model))
    front.show_panel()
    front.open_graph(server.graph(workflow, [sequence(2)], reports=False))
    order(server, hold="run")
    front.run()
    expect(front.part("headline")).to_contain_text("predicted")
    front.page.get_by_role("button", name="Cancel current run").click()
    expect(front.part("headline")).to_have_text("The run did not get under way")
    expect(front.lines).to_contain_text(["The run did not get under way"])


def test_cards_that_a_patch_keeps_from_sharing_the_picture_claim_no_gain(front, server):
    front.show_panel()
    server.sample(TRANSFORMER["flux nag"], sequence(2))
    expect(front.part("headline")).to_have_text("2 CPU workers each compute the whole picture")
    expect(front.part("split").get_by_title("All of each picture")).to_have_count(2)
    front.check_look()


def test_an_exact_second_sampler_does_not_hide_an_approximate_first_one(front, server):
    split = [sequence(2), cache("taylorseer")]
    graph = server.graph(WAN.but(sampler=(("steps", 7),)), split, reports=False)
    (first,) = ids_of(graph.nodes, "KSampler")
    inputs = graph.nodes[first]["inputs"] | {"latent_image": [first, 0], "steps": 2}
    graph.add("SaveLatent", samples=graph.add("KSampler", **inputs), filename_prefix="second")
    front.show_panel()
    server.run(graph)
    expect(front.part("run")).to_contain_text("Finished 2 steps")
    expect(front.part("tags")).to_contain_text("Distri's split: exact")
    expect(front.part("run")).to_contain_text("an earlier run, with an approximate result")


def test_recent_runs_put_the_step_times_of_two_plans_side_by_side(page, server):
    entries = page.part("runs").locator("li")
    expect(entries).to_have_count(0)  # Until its first answer, the panel has the last test's runs.
    server.sample(WAN.but(sampler=(("steps", 4),)), sequence(2))
    server.sample(WAN.but(sampler=(("steps", 4),)), CFG)
    plans = [re.compile(f"{plan}.*Finished 4 steps") for plan in ("CFG parallel", "Ulysses 2")]
    expect(entries).to_have_text(plans)
    times = [run["seconds_per_step"] for run in reversed(server.status()["runs"])]
    for entry, seconds in zip(entries.all(), times, strict=True):
        number, unit = re.search(r"([\d.]+) (m?s) a step", entry.text_content()).groups()
        shown = float(number) / (1000 if unit == "ms" else 1)
        assert shown == pytest.approx(seconds, rel=0.01, abs=0.001)
        track, filled = (entry.locator(f".distri-bar{end}").bounding_box() for end in ("", " div"))
        assert filled["width"] / track["width"] == pytest.approx(seconds / max(times), abs=0.02)
    page.check_look()


def test_the_picture_of_batch_parallel_shows_each_part_of_the_batch(page, server):
    server.sample(WAN.but(shape=(3, *WAN.shape[1:])), batch(2))
    expect(page.part("headline")).to_contain_text("2 CPU workers each make their own pictures")
    for share in ("67%", "33%"):
        expect(page.part("split").get_by_title(f"{share} of the batch's pictures")).to_be_visible()
    page.check_look()

    server.sample(WAN, batch(2))
    expect(page.part("headline")).to_have_text("One CPU worker does all the work, and one is idle")
    expect(page.part("split")).to_contain_text("CPU 2idle")


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such file name")
def test_markup_in_a_file_name_and_in_an_error_stays_text(front, server):
    def failing(graph, model):
        return graph.add("FailInTheModel", model=model, message=f"{MARKUP} went wrong")

    workflow = Workflow(file=server.file("sd15-small", MARKUP))
    front.show_panel()
    server.sample(workflow, patch(2))
    expect(front.part("run")).to_contain_text(f"{MARKUP}.safetensors")
    with pytest.raises(PromptFailed):
        server.sample(workflow.but(model=failing), patch(2))
    expect(front.part("error")).to_contain_text([f"{MARKUP} went wrong"] * 2)
    expect(front.part("run")).to_contain_text("Failed at step 1 of 2")
    assert front.panel.locator("img").count() == 0
    front.check_look()


def test_panel_tells_of_a_run_in_comfyui(front, server):
    def random(graph, model):
        return graph.add("LateNoiseInUNet", model=model, start=0)

    front.show_panel()
    server.sample(Workflow(model=random), FALLS_BACK, auto())
    run = front.part("run")
    expect(run).to_contain_text("Finished 2 steps")
    expect(front.part("headline")).to_have_text("ComfyUI runs this alone, on the CPU")
    expect(run.locator(".distri-notice")).to_contain_text(["LateNoiseInUNet"])
    expect(run.locator(".distri-chart > div")).to_have_count(2)
    expect(front.panel.locator(".distri-split, .distri-error, .distri-tag")).to_have_count(0)
    text = run.text_content()
    assert text.count("fallen back to stock ComfyUI") == 1
    assert "Fast path" not in text and "Waiting on the link" not in text
    front.check_look()
    assert front.errors == []
