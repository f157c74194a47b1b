"""The panel's warnings, and its label of what is exact, in ComfyUI's own frontend."""

import re

import pytest

from support.browser import MARKUP
from support.feature_caches import small_steps
from support.templates import ids_of
from support.workflows import CFG, cache, sequence, workflow_of

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect

WAN = workflow_of("wan-small")
TEN_STEPS = WAN.but(sampler=(("steps", 10),), model=small_steps)


def finish(page, server, graph):
    """Run `graph` from the page, and return the run's status once the panel shows its end."""
    page.open_graph(graph)
    server.wait(page.run())
    run = server.status()["run"]
    expect(page.part("run")).to_contain_text(f"Last runRun {run['id']}")
    page.check_look()
    return run


def test_the_label_says_what_it_covers_and_what_the_run_did(page, server):
    def easy_cache(graph, model):
        window = {"start_percent": 0.0, "end_percent": 1.0, "verbose": False}
        return graph.add("EasyCache", model=small_steps(graph, model), reuse_threshold=1, **window)

    def run(workflow, *nodes):
        return finish(page, server, server.graph(workflow, [sequence(2), *nodes], reports=False))

    shown, label = page.part("run"), page.part("tags").locator("span").first
    computed = len(run(TEN_STEPS.but(model=easy_cache))["steps"])
    assert computed < 10
    expect(label).to_have_text("Distri's split: exact")
    expect(shown).to_contain_text(f"skipped {10 - computed} of 10 steps, so the result is approx")

    run(TEN_STEPS, cache("teacache", 0))
    expect(label).to_have_text("Distri's split: exact")
    expect(shown).to_contain_text("The plan may approximate, but in this run it did not.")
    expect(shown).not_to_contain_text("Another node")

    skipped = sum(step["skipped"] for step in run(TEN_STEPS, cache("taylorseer"))["steps"])
    assert skipped > 0
    expect(label).to_have_text("Distri's split: approximate")
    expect(shown).to_contain_text(f"skipped {skipped} of 10 steps")


def test_cfg_parallel_at_cfg_1_shows_an_idle_card_and_the_split_to_use(page, server):
    finish(page, server, server.graph(WAN.but(sampler=(("cfg", 1.0),)), [CFG], reports=False))
    expect(page.part("headline")).to_have_text("One CPU worker does all the work, and one is idle")
    expect(page.part("split")).to_contain_text("CPU 2idle")
    expect(page.part("split").get_by_title("All of the prompts")).to_have_count(1)
    warning = page.part("run").locator(".distri-notice").filter(has_text="CFG 1")
    expect(warning).to_be_visible()
    expect(warning).to_contain_text(re.compile("Use .*sequence parallel", re.IGNORECASE))


def test_of_two_set_nodes_a_warning_names_the_one_that_counts_as_text(page, server):
    graph = server.graph(WAN, [sequence(3), sequence(2)], reports=False)
    for key, title in zip(ids_of(graph.nodes, "DistriSet"), ("Early", MARKUP), strict=True):
        graph.nodes[key]["_meta"] = {"title": title}
    run = finish(page, server, graph)
    warnings = page.part("run").locator(".distri-notice")
    expect(warnings).to_have_text(run["warnings"])
    expect(warnings.filter(has_text="Early")).to_contain_text(MARKUP)
    assert page.panel.locator("img").count() == 0


def test_each_warning_of_the_log_shows_with_its_run_or_with_its_prompt(page, server):
    def warning(graph, model):
        return graph.add("WarnsInWorkers", model=graph.add("WarnsInComfyUI", model=model, lines=1))

    graph = server.graph(WAN.but(model=warning), [sequence(2)], reports=False)
    graph.add("WarnsOutsideARun", after=[*ids_of(graph.nodes, "KSampler"), 0])
    run = finish(page, server, graph)
    assert "A pack has found" in run["warning"] and "A block has warned" in run["warning"]
    expect(page.part("run").locator(".distri-notice")).to_have_text(run["warnings"])
    expect(page.part("warnings")).to_contain_text("This belongs to no run.")
