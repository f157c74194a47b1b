"""ComfyUI's own frontend in a headless Chromium, which reaches the test's server and no other."""

import shutil
from contextlib import contextmanager

import pytest

from support.templates import api_workflow, template

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000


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

    def __init__(self, browser, server, pack="my-distri.v2", **settings):
        self.pack, self.errors, self.polls = pack, [], 0
        # A newcomer gets an empty workflow. The usual one asks other hosts about its models.
        quiet = {"Comfy.TutorialCompleted": False, "Comfy.Minimap.Visible": False}
        server.request("/settings", quiet | {"Comfy.VueNodes.Enabled": False} | settings)
        size = {"width": 1800, "height": 1000}
        self.page = page = browser.new_page(viewport=size, service_workers="block", locale="en-US")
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
        if message.type == "error":
            self.errors.append(f"{message.text} ({message.location['url']})")

    def _count_poll(self, request):
        self.polls += request.url.endswith("/distri/status")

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
        self.page.get_by_test_id("queue-button").click()

    def show_panel(self, shown=True):
        if self.panel.is_visible() != shown:
            self.tab.click()
        self.panel.wait_for(state="visible" if shown else "detached")
