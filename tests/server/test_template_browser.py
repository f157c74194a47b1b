"""The templates' thumbnails, notes and offers to download, in ComfyUI's own frontend."""

import pytest

from support.templates import NAMES, listed_files, overlapping, template

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect

# A click on a download's link is recorded, and leads nowhere.
RECORD_LINKS = """() => {
  window.followed = [];
  HTMLAnchorElement.prototype.click = function () { followed.push([this.download, this.href]); };
}"""
BOXES = """(nodes) => nodes.map((node) => {
  const { x, y, width, height } = node.getBoundingClientRect();
  return [node.dataset.nodeId, [x, y, width, height]];
})"""


def show_missing_files(front):
    """Open the list of missing files from ComfyUI's notice, and return its Download buttons."""
    front.page.get_by_test_id("error-overlay-see-errors").click()
    return front.page.get_by_test_id("missing-model-download")


def model_name(front):
    return front.saved()[0]["1"]["inputs"]["model_name"]


def test_the_template_browser_shows_each_thumbnail(front):
    front.page.locator(".templates-tab-button").click()
    front.page.get_by_role("dialog").get_by_text(front.pack).first.click()
    for name in NAMES:
        card = front.page.get_by_test_id(f"template-workflow-{name}")
        card.scroll_into_view_if_needed()
        # ComfyUI's picture for a template without a thumbnail has no text in its place.
        expect(card.get_by_alt_text(name)).to_have_js_property("naturalWidth", 512)
    front.page.keyboard.press("Escape")
    front.page.get_by_role("dialog").wait_for(state="detached")


@pytest.mark.parametrize("name", NAMES)
def test_comfyui_offers_each_missing_file_but_a_gguf_one_and_the_note_fits(front, name):
    front.page.evaluate(RECORD_LINKS)
    front.open(name)
    files = listed_files(name).values()
    offered = [file for file in files if not file["name"].endswith(".gguf")]
    expect(show_missing_files(front)).to_have_count(len(offered))
    front.page.get_by_test_id("missing-model-download-all").click()
    followed = front.page.evaluate("followed")
    assert sorted(followed) == sorted([file["name"], file["url"]] for file in offered)

    note = front.page.locator(".comfy-markdown .tiptap")
    links = note.locator("a").evaluate_all("links => links.map((link) => link.href)")
    assert links == [file["url"] for file in files]
    assert note.evaluate("note => note.scrollHeight <= note.clientHeight")


@pytest.mark.parametrize("look", ["dark", "nodes 2.0"])
def test_a_downloaded_model_is_found_at_a_refresh_and_when_a_template_opens(front, server, look):
    front.take_look(look)
    name = "sd_xl_base_1.0.safetensors"
    front.open("auto_parallel")
    buttons = show_missing_files(front)
    expect(buttons).to_have_count(1)
    assert model_name(front) == name

    downloaded = server.models / "checkpoints" / name
    downloaded.touch()
    try:
        front.page.get_by_test_id("missing-model-header-refresh").click()
        expect(buttons).to_have_count(0)
        assert model_name(front) == f"checkpoints/{name}"

        front.open("sdxl_lora_controlnet")
        expect(show_missing_files(front)).to_have_count(2)
        assert model_name(front) == f"checkpoints/{name}"
    finally:
        downloaded.unlink()
        front.page.evaluate("app.refreshComboInNodes()")


def test_no_nodes_overlap_when_nodes_2_draws_them(front):
    front.take_look("nodes 2.0")
    for name in NAMES:
        front.open(name)
        nodes = front.page.locator(".lg-node")
        expect(nodes).to_have_count(len(template(name)["nodes"]))
        front.drawn()
        assert overlapping(dict(nodes.evaluate_all(BOXES))) == [], name
