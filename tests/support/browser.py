"""ComfyUI's own frontend in a headless Chromium, which reaches the test's server and no other."""

import re
import shutil
from contextlib import contextmanager

import pytest

from support.processes import eventually
from support.templates import api_workflow, template

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000
MARKUP = "<img src=x onerror=document.title='ran'>"
# Each is a theme, and whether Nodes 2.0 draws the nodes.
LOOKS = {"dark": ("dark", False), "light": ("light", False), "nodes 2.0": ("dark", True)}

_ONLY_A_BLANK_TAB = """async () => {
  const { command, workflow: tabs } = app.extensionManager;
  const earlier = [...tabs.openWorkflows];
  await command.execute("Comfy.NewBlankWorkflow");
  for (const tab of earlier) await tabs.closeWorkflow(tab);
}"""
_OPEN_API_FORMAT = """(nodes) => {
  app.loadApiJson(nodes, null);
  app.graph.id = crypto.randomUUID();
  for (const widget of app.graph.nodes.flatMap((node) => node.widgets ?? [])) {
    if (widget.name === "control_after_generate") widget.value = "fixed";
  }
}"""
# This paints each text's backgrounds and then its colour, and so reads any notation of colours.
_CONTRASTS = """(panel) => {
  const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function luminance(colours) {
    for (paint.fillStyle of colours) paint.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data]
      .map((v) => (v <= 10 ? v / 3295 : ((v / 255 + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  }
  const behind = (part) =>
    part ? [...behind(part.parentElement), getComputedStyle(part).backgroundColor] : ["white"];
  const hasText = (part) => [...part.childNodes].some((n) => n.nodeType === Node.TEXT_NODE);
  const texts = [...panel.querySelectorAll(":not(:disabled)")].filter(hasText).map((part) => {
    const [back, fore] = [[], [getComputedStyle(part).color]]
      .map((top) => luminance([...behind(part), ...top]) + 0.05);
    return [part.textContent, Math.max(back / fore, fore / back)];
  });
  const spill = panel.scrollWidth - panel.clientWidth;
  return { background: luminance(behind(panel)), texts, spill };
}"""


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if not program:
        pytest.skip(f"needs a browser on PATH, as one of: {', '.join(_PROGRAMS)}")
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=_FLAGS)


class Frontend:
    """Drives one page of the frontend from pytest's process, for the tests of one file."""

    def __init__(self, browser, server, pack="my-distri.v2", scale=1, **settings):
        self.pack, self.errors, self.polls = pack, [], 0
        self._theme = "dark"
        # A newcomer gets an empty workflow. The usual one asks other hosts about its models.
        quiet = {"Comfy.TutorialCompleted": False, "Comfy.Minimap.Visible": False}
        usual = {"Comfy.VueNodes.Enabled": False, "Comfy.ColorPalette": self._theme}
        server.request("/settings", quiet | usual | settings)
        size = {"width": 1800, "height": 1000}
        self.page = page = browser.new_page(
            viewport=size, device_scale_factor=scale, service_workers="block", locale="en-US"
        )
        page.set_default_timeout(PATIENCE_MS)
        page.route(lambda url: not url.startswith(f"{server.url}/"), lambda route: route.abort())
        # The environment leaves out ComfyUI's own templates.
        page.route(f"{server.url}/templates/*", lambda route: route.fulfill(json=[]))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", self._note_error)
        page.on("request", self._count_poll)
        page.goto(server.url)
        self.tab, self.panel = page.locator(".distri-tab-button"), page.locator(".distri-panel")
        self.lines = page.locator(".distri-plan-line")
        self.tab.wait_for()
        # The template browser opens by itself, and must be closed.
        page.get_by_role("dialog").get_by_text(pack).first.wait_for()
        page.keyboard.press("Escape")
        page.get_by_role("dialog").wait_for(state="detached")

    def _note_error(self, message):
        # The page would ask that host for the sizes of a template's models, but may not.
        is_about_sizes = "https://huggingface.co/" in message.text
        if message.type == "error" and not is_about_sizes:
            self.errors.append(f"{message.text} ({message.location['url']})")

    def _count_poll(self, request):
        self.polls += request.url.endswith("/distri/status")

    def reset(self):
        self.page.unroute("**/distri/**")
        self.show_panel(False)
        self.page.evaluate(_ONLY_A_BLANK_TAB)
        self.take_look("dark")
        self.errors.clear()  # A bare ComfyUI starts with some, about its own files.

    def take_look(self, name):
        self._theme, has_vue_nodes = LOOKS[name]
        settings = {"Comfy.ColorPalette": self._theme, "Comfy.VueNodes.Enabled": has_vue_nodes}
        for setting in settings.items():
            # This does not wait until the server has stored it, as that may be stopped.
            script = "pair => void app.extensionManager.setting.set(...pair).catch(() => {})"
            self.page.evaluate(script, setting)
        self.page.wait_for_function(
            "wanted => LiteGraph.vueNodesMode === wanted", arg=has_vue_nodes
        )
        self.drawn()

    def check_look(self):
        """The panel has the theme's background, WCAG's contrast of 4.5, and no text that spills.

        Opacity is left out, as it dims only what is switched off or out of date.
        """
        found = self.panel.evaluate(_CONTRASTS)
        assert (found["background"] > 0.5) == (self._theme == "light")
        assert found["texts"] and [text for text, ratio in found["texts"] if ratio < 4.5] == []
        assert found["spill"] == 0
        assert not re.search(r"\b(null|undefined|NaN|Infinity)\b", self.panel.text_content())

    def part(self, name):
        """Locate what has the class `distri-NAME` in the panel."""
        return self.panel.locator(f".distri-{name}")

    def button(self, name):
        return self.panel.get_by_role("button", name=name, exact=True)

    def open_graph(self, graph):
        """Open a workflow of the API's format in a new tab, with its seeds fixed."""
        self.page.evaluate("app.refreshComboInNodes()")  # The test may have written a model.
        earlier = self.tab_index()
        self.page.evaluate(_OPEN_API_FORMAT, graph.nodes)
        eventually(lambda: self.tab_index() != earlier)
        self.drawn()

    def tab_index(self):
        script = "w => w.openWorkflows.indexOf(w.activeWorkflow)"
        return self.page.evaluate(f"({script})(app.extensionManager.workflow)")

    def go_to_tab(self, index):
        self.page.locator(".workflow-tab").nth(index).click()
        eventually(lambda: self.tab_index() == index)
        self.drawn()

    def set_input(self, node_id, name, value):
        script = """([id, name, value]) => {
          app.graph.getNodeById(id).widgets.find((widget) => widget.name === name).value = value;
        }"""
        self.page.evaluate(script, [node_id, name, value])

    def toggle_bypass(self, node_id):
        self.page.evaluate("id => app.canvas.selectItems([app.graph.getNodeById(id)])", node_id)
        self.page.locator("#graph-canvas").press("Control+b")
        self.page.evaluate("app.canvas.deselectAll()")

    def open(self, name):
        """Open a template from the route that the template browser takes it from."""
        route = f"/api/workflow_templates/{self.pack}/{name}.json"
        self.load(self.page.evaluate("async route => (await fetch(route)).json()", route))

    def open_changed(self, name, nodes):
        """Open the template with its own links, and with the classes and values of `nodes`."""
        workflow, original = template(name), api_workflow(name)
        for node in workflow["nodes"]:
            key = str(node["id"])
            if nodes.get(key) != original.get(key):
                old, new = original[key], nodes[key]
                values = [value for value in new["inputs"].values() if not isinstance(value, list)]
                if "seed" in old["inputs"]:
                    values.insert(1, "randomize")
                node.update(type=new["class_type"], widgets_values=values)
        self.load(workflow)

    def load(self, workflow):
        script = "w => app.loadGraphData(w, true, true, null, { openSource: 'template' })"
        self.page.evaluate(script, workflow)
        self.drawn()

    def drawn(self):
        self.page.evaluate(
            "async () => { for (const _ of 'ab') await new Promise(requestAnimationFrame) }"
        )

    def saved(self):
        """Return the API prompt, and each node's `widgets_values`."""
        both = self.page.evaluate(
            "async () => JSON.parse(JSON.stringify(await app.graphToPrompt()))"
        )
        for node in both["output"].values():
            del node["_meta"]
        nodes = both["workflow"]["nodes"]
        return both["output"], {node["id"]: node.get("widgets_values", []) for node in nodes}

    def announce(self, nodes, text):
        """Show a plan line on those nodes, as the server's event does."""
        script = "detail => app.api.dispatchCustomEvent('distri.plan', detail)"
        self.page.evaluate(script, {"nodes": nodes, "text": text})
        self.drawn()

    def run(self):
        """Press Run, and return the prompt's id."""
        with self.page.expect_response("**/api/prompt") as answer:
            self.page.get_by_test_id("queue-button").click()
        return answer.value.json()["prompt_id"]

    def answer_with(self, **response):
        """Answer for the pack's routes in the server's place, until the test ends."""
        self.page.unroute("**/distri/**")
        self.page.route("**/distri/**", lambda route: route.fulfill(**response))

    def wait_for_polls(self, count=2):
        for _ in range(count):
            with self.page.expect_response("**/distri/status"):
                pass
        self.drawn()

    def show_panel(self, shown=True):
        if self.panel.is_visible() != shown:
            self.tab.click()
        self.panel.wait_for(state="visible" if shown else "detached")
