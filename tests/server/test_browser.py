"""The templates, the plan line and the panel, in ComfyUI's own frontend."""

import itertools
import os
import shutil

import psutil
import pytest

from comfy_server import PromptFailed
from environment import comfyui_dir
from support.browser import Frontend, chromium
from support.processes import eventually, gone
from support.templates import NAMES, api_workflow, ids_of, shrunk, template
from support.workflows import FALLS_BACK, Workflow, auto, patch

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect

LONG_PLAN = "CFG parallel with Ulysses 2 with teacache on cuda:0, cuda:1, cuda:2, cuda:3"
MARKUP = "<img src=x onerror=document.title='ran'>"


@pytest.fixture(scope="module")
def frontend(shared_server):
    shutil.copy(comfyui_dir() / "input/example.png", shared_server.base / "input")
    with chromium() as browser:
        yield Frontend(browser, shared_server)


@pytest.fixture
def front(frontend, server):
    frontend.errors.clear()  # a bare ComfyUI starts with some, about its own files
    yield frontend
    frontend.page.unroute("**/distri/*")
    frontend.show_panel(False)


def overlapping(boxes):
    """The pairs of names whose (x, y, width, height) meet."""
    return [
        (first, second)
        for (first, a), (second, b) in itertools.combinations(boxes.items(), 2)
        if all(a[i] < b[i] + b[i + 2] and b[i] < a[i] + a[i + 2] for i in (0, 1))
    ]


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


LINE_AMONG_WIDGETS = """() => {
  const node = app.graph.getNodeById(5), { ds, canvas } = app.canvas;
  const line = document.querySelector(".distri-plan-line").getBoundingClientRect();
  const top = canvas.getBoundingClientRect().top + ds.scale * (ds.offset[1] + node.pos[1]);
  const edges = [line.top, line.bottom].map((y) => (y - top) / ds.scale);
  const lastWidget = node.widgets.find(({ name }) => name === "warmup_steps");
  return [lastWidget.y + LiteGraph.NODE_WIDGET_HEIGHT, ...edges, node.size[1]];
}"""


def test_plan_line_is_replaced_lies_below_the_widgets_and_is_only_on_our_nodes(front):
    front.open("sdxl_patch_parallel")
    front.announce(["5"], "no split")
    front.announce(["5", "2", "99", "2:1"], MARKUP + LONG_PLAN)
    expect(front.lines).to_have_text([MARKUP + LONG_PLAN])
    expect(front.lines).to_be_visible()
    edges = front.page.evaluate(LINE_AMONG_WIDGETS)
    assert edges == sorted(edges) and edges[2] - edges[1] >= 12
    assert front.errors == []


def test_plan_line_inside_a_subgraph(front):
    front.open("sdxl_patch_parallel")
    front.page.evaluate("void app.graph.convertToSubgraph(new Set([app.graph.getNodeById(5)]))")
    before = front.saved()
    (inner,) = ids_of(before[0], "Sampler")
    assert ":" in inner
    front.announce([inner], LONG_PLAN)
    assert front.saved() == before
    front.page.evaluate("app.canvas.setGraph(app.graph.nodes.find(n => n.subgraph).subgraph)")
    expect(front.lines).to_have_text([LONG_PLAN])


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
    expect(front.panel.locator(".distri-tag")).to_have_text(["exact", "verified"])

    workers = [psutil.Process(w["pid"]) for w in server.request("/distri/status")["workers"]]
    assert len(workers) == 2 and not any(map(gone, workers))
    button = front.panel.get_by_role("button", name="Stop workers")
    button.click()
    expect(front.panel.locator(".distri-worker")).to_have_count(0)
    eventually(lambda: all(map(gone, workers)))
    expect(button).to_be_disabled()
    assert front.errors == []


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such file name")
def test_markup_in_a_file_name_and_in_an_error_stays_text(front, server):
    def failing(graph, model):
        return graph.add("FailInTheModel", model=model, message=f"{MARKUP} went wrong")

    workflow = Workflow(file=server.file("sd15-small", MARKUP))
    front.show_panel()
    server.sample(workflow, patch(2))
    expect(front.panel).to_contain_text(f"{MARKUP}.safetensors")
    with pytest.raises(PromptFailed):
        server.sample(workflow.but(model=failing), patch(2))
    expect(front.panel.locator(".distri-error")).to_contain_text(f"{MARKUP} went wrong")
    assert front.panel.locator("img").count() == 0


def test_panel_tells_of_a_run_in_comfyui(front, server):
    def random(graph, model):
        return graph.add("LateNoiseInUNet", model=model, start=0)

    front.show_panel()
    server.sample(Workflow(model=random), FALLS_BACK, auto())
    expect(front.panel.locator(".distri-notice")).to_contain_text("LateNoiseInUNet")
    expect(front.panel.locator(".distri-chart > div")).to_have_count(2)
    expect(front.panel.locator(".distri-tag")).to_have_text(["exact"])
    expect(front.panel.locator(".distri-split, .distri-error")).to_have_count(0)
    text = front.panel.text_content()
    assert text.count("fallen back to stock ComfyUI") == 1
    assert "Fast path" not in text and "Waiting on links" not in text
    assert front.errors == []


NOTHING = {"transport": None, "workers": [], "run": None, "last_error": None}
ON_GPUS = NOTHING | {
    "transport": "NCCL",
    "workers": [
        {"rank": 0, "device": "cuda:0", "name": "RTX 4090", "pid": 1, "state": "sampling"}
        | {"memory": {"used": 6 * 2**30, "total": 24 * 2**30}},
        {"rank": 1, "device": "cuda:1", "name": None, "pid": 2, "state": "dead", "memory": None},
    ],
    "run": {
        **{"model": "flux1-dev.safetensors", "plan": "Ulysses 2 with teacache", "exact": False},
        "degrees": {"cfg": 1, "tp": 1, "patch": 1, "ulysses": 2, "ring": 1},
        "split": [
            {"rank": 0, "device": "cuda:0", "half": 0, "tokens": [0, 0.75], "weights": [0, 1]},
            {"rank": 1, "device": "cuda:1", "half": 0, "tokens": [0.75, 1], "weights": [0, 1]},
        ],
        **{"reason": "It fits on each card.", "warning": "A slow link.", "predicted_speedup": 1.84},
        "steps": [
            {"step": 0, "seconds": 2.9, "waiting": 0.5, "skipped": False},
            {"step": 1, "seconds": 0.1, "waiting": 0, "skipped": True},
            {"step": 2, "seconds": 1, "waiting": 0.5, "skipped": False},
        ],
        **{"running": True, "waiting_is": "estimated", "fast_path": True, "eager_because": None},
    },
}


def answer_with(front, **response):
    front.page.unroute("**/distri/*")
    front.page.route("**/distri/*", lambda route: route.fulfill(**response))


def test_panel_shows_what_only_gpus_report(front):
    answer_with(front, json=ON_GPUS)
    front.show_panel()
    for words in (
        *("6.0 of 24.0 GB", "dead", "NCCL", "approximate", "It fits on each card.", "A slow link."),
        *("speed-up1.8", "with CUDA graphs", "(estimated)25%", "Skipped1 of 3", "3 steps4.0 s"),
    ):
        expect(front.panel).to_contain_text(words)
    assert "null" not in front.panel.text_content()
    track = front.panel.get_by_title("Image: 75% to 100%")
    whole, part = track.bounding_box(), track.locator("div").bounding_box()
    assert (part["x"] - whole["x"]) / whole["width"] == pytest.approx(0.75, abs=0.02)
    assert part["width"] / whole["width"] == pytest.approx(0.25, abs=0.02)


def test_panel_with_nothing_to_show_and_with_no_answer(front):
    answer_with(front, status=502)
    front.show_panel()
    expect(front.panel.get_by_role("alert")).to_contain_text("502")
    answer_with(front, json=NOTHING)
    expect(front.panel).to_contain_text("No workers yet")
    expect(front.panel.get_by_role("alert")).to_have_count(0)
    expect(front.panel.get_by_role("button")).to_be_disabled()


def test_panel_polls_only_while_it_is_open(front):
    for _ in range(2):  # it starts again, too
        for _ in range(2):
            with front.page.expect_request("**/distri/status"):
                front.show_panel()
        front.show_panel(False)
        front.drawn()
        polls = front.polls
        front.page.wait_for_timeout(2500)  # two polls' worth
        assert front.polls == polls
