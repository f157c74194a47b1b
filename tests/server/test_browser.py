"""The templates, in ComfyUI's own frontend."""

import psutil
import pytest

from support.processes import eventually, gone
from support.templates import NAMES, api_workflow, ids_of, overlapping, shrunk, template

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect

LONG_PLAN = "CFG parallel with Ulysses 2 with teacache on cuda:0, cuda:1, cuda:2, cuda:3"


@pytest.mark.parametrize("name", NAMES)
def test_template_opens_cleanly_and_equals_its_api_workflow_with_and_without_plan_lines(
    front, name
):
    front.open(name)
    unknown = "app.graph.nodes.map(n => n.type).filter(t => !LiteGraph.registered_node_types[t])"
    assert front.page.evaluate(unknown) == []
    values = {node["id"]: node["widgets_values"] for node in template(name)["nodes"]}
    assert front.saved() == (api_workflow(name), values)

    ours = ids_of(api_workflow(name), "Distri")
    front.announce(ours, LONG_PLAN)
    expect(front.lines).to_have_text([LONG_PLAN] * len(ours))
    assert front.saved() == (api_workflow(name), values)
    bounds = "Object.fromEntries(app.graph.nodes.map(n => [n.id, [...n.getBounding()]]))"
    assert overlapping(front.page.evaluate(bounds)) == []
    assert front.errors == []


def test_the_template_browser_offers_them_all_and_opens_one(front):
    front.page.locator(".templates-tab-button").click()
    front.page.get_by_role("dialog").get_by_text(front.pack).first.click()
    for name in NAMES:
        expect(front.page.get_by_test_id(f"template-workflow-{name}")).to_be_attached()
    front.page.get_by_test_id("template-workflow-flux_tensor_parallel").click()
    eventually(lambda: front.saved()[0] == api_workflow("flux_tensor_parallel"))


def test_a_template_runs_from_the_page_and_the_button_stops_its_workers(front, server):
    name = "wan_cfg_parallel"
    server.request("/distri/stop", {})
    nodes = shrunk(server, name).nodes
    front.page.evaluate("app.refreshComboInNodes()")
    front.open_changed(name, nodes)
    assert front.saved()[0] == nodes
    front.show_panel()
    front.run()

    for line in ("CFG parallel on cpu, cpu", "2 bands on cpu, cpu"):
        expect(front.lines.filter(has_text=line).first).to_be_visible()
    eventually(lambda: not any(server.request("/queue").values()), 300)
    expect(front.panel.locator(".distri-state")).to_have_text(["idle", "idle"])
    expect(front.panel.locator(".distri-chart > div")).to_have_count(2)
    for words in ("wan-small.safetensors", "CFG parallel", "because the workers are on the CPU"):
        expect(front.panel).to_contain_text(words)
    expect(front.part("tags").locator("span")).to_have_text(["Distri's split: exact", "verified"])

    workers = [psutil.Process(w["pid"]) for w in server.request("/distri/status")["workers"]]
    assert len(workers) == 2 and not any(map(gone, workers))
    button = front.panel.get_by_role("button", name="Stop workers")
    button.click()
    expect(front.panel.locator(".distri-worker")).to_have_count(0)
    eventually(lambda: all(map(gone, workers)))
    expect(button).to_be_disabled()
    assert front.errors == []
