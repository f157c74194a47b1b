"""The plan line on the nodes, and which workflow gets it, in ComfyUI's own frontend."""

import pytest

from comfy_server import PromptFailed
from support.browser import MARKUP, Frontend
from support.statuses import run_on, status_of
from support.templates import ids_of
from support.workflows import CFG, devices, sequence, workflow_of

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect

LONG_PLAN = "CFG parallel with Ulysses 2 with teacache on cuda:0, cuda:1, cuda:2, cuda:3"
LINE = "2 CPU workers share each picture · Ulysses 2 on cpu, cpu"
WAN = workflow_of("wan-small")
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


def open_held(page, server, hold):
    """Open a workflow that waits before it samples. Return the id of its Set node."""

    def held(graph, latent):
        return graph.add("HoldsBeforeSampling", latent=latent, path=str(hold))

    graph = server.graph(WAN.but(latent=held), [sequence(2)], reports=False)
    page.open_graph(graph)
    return ids_of(graph.nodes, "DistriSet")[0]


def expect_line(page, text=LINE):
    expect(page.lines).to_have_text([text])
    expect(page.lines).to_be_visible()


def expect_no_line_after(page, server, prompt_id):
    server.wait(prompt_id)
    expect(page.part("run")).to_contain_text("Finished 2 steps")
    page.wait_for_polls()
    assert page.lines.count() == 0


def test_only_the_tab_that_ran_gets_the_line_though_a_copy_has_the_same_ids(page, server, hold):
    open_held(page, server, hold)
    ran, workflow_id = page.tab_index(), page.page.evaluate("app.graph.id")
    hold.touch()
    prompt_id = page.run()
    page.load(page.page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))"))
    copy = page.tab_index()
    assert copy != ran and page.page.evaluate("app.graph.id") == workflow_id
    hold.unlink()
    expect_no_line_after(page, server, prompt_id)

    page.go_to_tab(ran)
    expect_line(page)
    page.check_look()
    page.go_to_tab(copy)
    expect(page.lines).to_have_count(0)


def test_a_node_in_a_subgraph_gets_the_line_only_in_the_tab_that_ran(page, server, hold):
    enter = "app.canvas.setGraph(app.graph.nodes.find(n => n.subgraph).subgraph)"
    wrap = "id => void app.graph.convertToSubgraph(new Set([app.graph.getNodeById(id)]))"
    page.page.evaluate(wrap, open_held(page, server, hold))
    ran = page.tab_index()
    hold.touch()
    prompt_id = page.run()
    page.load(page.page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))"))
    page.page.evaluate(enter)
    hold.unlink()
    expect_no_line_after(page, server, prompt_id)

    page.go_to_tab(ran)
    page.page.evaluate(enter)
    expect_line(page)


def test_a_prompt_from_the_api_leaves_no_line_on_the_same_workflow(page, server):
    graph = server.graph(WAN, [sequence(2)], reports=False)
    page.open_graph(graph)
    expect_no_line_after(page, server, server.submit(graph))


def test_a_prompt_from_another_page_leaves_its_line_only_there(front, server):
    graph = server.graph(WAN, [sequence(2)], reports=False)
    other = Frontend(front.page.context.browser, server)
    with other.page:
        for each in (front, other):
            each.open_graph(graph)
        front.show_panel()
        expect_no_line_after(front, server, other.run())
        expect_line(other)


def test_the_line_stays_for_a_cached_result_and_leaves_a_bypassed_node(page, server, hold):
    node = open_held(page, server, hold)
    server.wait(page.run())
    expect_line(page)
    server.wait(page.run())
    expect(page.part("prompt")).to_contain_text("from its cache")
    expect_line(page)

    page.toggle_bypass(node)
    expect(page.lines).to_have_count(0)
    page.toggle_bypass(node)  # Nothing has run since, so the line is true again.
    expect_line(page)
    page.toggle_bypass(node)
    server.wait(page.run())
    page.toggle_bypass(node)
    page.wait_for_polls()
    assert page.lines.count() == 0


def test_a_prompt_that_fails_before_its_plan_leaves_no_earlier_line(front, server):
    graph = server.graph(WAN, [sequence(2), devices("auto")], reports=False)
    front.open_graph(graph)
    server.wait(front.run())
    expect(front.lines).to_have_text([LINE] * 2)
    front.set_input(*ids_of(graph.nodes, "DistriDevices"), "devices", "nonsense")
    with pytest.raises(PromptFailed):
        server.wait(front.run())
    expect(front.lines).to_have_count(0)


def test_the_line_takes_no_words_from_a_restarted_server_s_run_of_the_same_id(front, server):
    front.answer_with(json=status_of(run_on(id=1, prompt_id="after the restart")))
    front.open_graph(server.graph(WAN, [sequence(2)], reports=False))
    front.show_panel()
    server.wait(front.run())
    assert server.status()["run"]["id"] == 1
    front.wait_for_polls()
    expect_line(front, "Ulysses 2 on cpu, cpu")


def test_the_line_tells_of_a_card_that_idled(page, server):
    page.open_graph(server.graph(WAN.but(sampler=(("cfg", 1.0),)), [CFG], reports=False))
    server.wait(page.run())
    idled = "One CPU worker does all the work, and one is idle"
    expect_line(page, f"{idled} · CFG parallel on cpu, cpu")
