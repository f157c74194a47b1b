"""Compare with one card, by its button in ComfyUI's own frontend."""

import re

import pytest

from support.comparing import order, outcome, start, wait_for_call
from support.templates import ids_of
from support.workflows import sequence, workflow_of

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect

COMPARE = "Compare with one card"
WATCHED = workflow_of(
    "wan-small",
    sampler=(("steps", 6),),
    model=lambda graph, model: graph.add("Watched", model=model),
)


def sample(page, server):
    """Open a workflow and run it. Return the id of its sampler."""
    graph = server.graph(WATCHED, [sequence(2)], reports=False)
    page.open_graph(graph)
    server.wait(page.run())
    expect(page.part("run")).to_contain_text("Finished 6 steps")
    return ids_of(graph.nodes, "KSampler")[0]


def seconds_in(locator):
    number, unit = re.search(r"([\d.]+) (m?s) a step", locator.text_content()).groups()
    return float(number) / (1000 if unit == "ms" else 1)


def read_clipboard(page):
    page.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    return page.page.evaluate("Reflect.get(Navigator.prototype, 'clipboard', navigator).readText()")


def test_the_button_measures_the_gain_and_a_later_run_marks_it_as_earlier(page, server):
    shown = page.part("comparison")
    expect(shown).to_contain_text(server.status()["cannot_compare"])
    expect(page.button(COMPARE)).to_be_disabled()
    sampler = sample(page, server)
    page.button(COMPARE).click()
    expect(page.part("result")).to_be_visible()

    comparison = outcome(server)
    result, sides = comparison["result"], page.part("side")
    expect(sides).to_contain_text(["2 CPU workers · Ulysses 2", "One process · stock ComfyUI"])
    times = [result["seconds_per_step"][side] for side in ("plan", "stock")]
    assert list(map(seconds_in, sides.locator(".distri-strong").all())) == pytest.approx(
        times, rel=0.01, abs=0.001
    )
    words = re.search(r"([\d.]+) times|about as fast", page.part("headline").text_content())
    assert float(words[1] or 1) == pytest.approx(result["gain"], abs=0.051)
    expect(page.part("headline").locator("span")).to_have_text("measured")
    peaks = [f"{card['plan'] / 2**30:.1f} GB" for card in result["peak_memory"]]
    expect(shown.locator("td:nth-child(2)")).to_have_text(peaks)
    expect(shown).to_contain_text(re.compile("identical|the same but for rounding"))
    expect(shown).to_contain_text(result["notes"][0])
    page.check_look()

    page.button("Copy report").click()
    expect(shown.get_by_role("status")).to_have_text("Copied.")
    assert read_clipboard(page) == comparison["report"]

    expect(shown).not_to_contain_text("earlier run")
    page.set_input(sampler, "seed", 8)
    server.wait(page.run())
    expect(shown).to_contain_text("Of an earlier run: run 1")
    page.check_look()


def test_it_waits_its_turn_shows_its_progress_and_can_be_cancelled(page, server):
    shown, sampler = page.part("comparison"), sample(page, server)
    order(server, hold="run")
    page.set_input(sampler, "seed", 8)
    page.run()
    expect(page.part("run")).to_contain_text("This run")
    page.button(COMPARE).click()
    expect(shown).to_contain_text("Waiting for its turn in ComfyUI's queue")
    expect(page.button(COMPARE)).to_be_disabled()
    page.check_look()

    order(server, hold="plan")
    wait_for_call(server, "plan")
    expect(shown).to_contain_text(server.status()["comparison"]["stage"])
    expect(shown.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "50")
    page.check_look()

    page.button("Cancel").click()
    expect(shown).to_contain_text("The comparison was cancelled.")
    expect(page.button(COMPARE)).to_be_enabled()
    expect(page.button("Cancel")).to_have_count(0)
    expect(page.part("run")).to_contain_text("Finished 6 steps")
    page.check_look()


def test_comfyui_s_own_list_of_jobs_shows_it_and_cancels_it(front, server):
    front.show_panel()
    sample(front, server)
    order(server, hold="stock")
    front.button(COMPARE).click()
    wait_for_call(server, "stock")
    front.page.get_by_role("button", name="1 active").click()
    job = front.page.locator("[data-job-id]").filter(has_text="Running")
    job.hover()
    job.get_by_role("button", name="Cancel").click()
    expect(front.part("comparison")).to_contain_text("The comparison was cancelled.")
    expect(job).to_have_count(0)
    front.page.get_by_role("button", name="0 active").click()
    assert front.errors == []


def test_the_report_is_copied_also_where_the_page_has_no_clipboard(front, server):
    front.show_panel()
    sample(front, server)
    front.button(COMPARE).click()
    expect(front.button("Copy report")).to_be_enabled()
    # So it is when ComfyUI is opened over plain http from another machine.
    hide = "void Object.defineProperty(navigator, 'clipboard', { configurable: true })"
    front.page.evaluate(hide)
    front.button("Copy report").click()
    report = outcome(server)["report"]
    expect(front.panel.locator("pre")).to_be_visible()
    front.wait_for_polls()
    assert front.page.evaluate("getSelection().toString()").strip() == report.strip()
    assert read_clipboard(front).strip() == report.strip()
    front.page.evaluate("delete navigator.clipboard")
    front.check_look()


def test_what_keeps_it_from_a_result_gets_a_plain_message(front, server):
    front.show_panel()
    shown = front.part("comparison")
    sample(front, server)
    order(server, memory="stock")
    front.button(COMPARE).click()
    expect(shown).to_contain_text("Too large for one process")
    expect(front.part("state")).to_have_text(["idle"] * 2)
    front.check_look()

    order(server, bug="plan")
    front.button(COMPARE).click()
    expect(shown.locator(".distri-error")).to_contain_text("The comparison failed.")
    expect(shown.locator(".distri-error")).to_contain_text(outcome(server)["message"])
    front.check_look()

    server.request("/free", {"unload_models": True})
    expect(shown).to_contain_text("The last run's model has been unloaded")
    expect(front.button(COMPARE)).to_be_disabled()


def test_a_click_that_another_page_has_beaten_shows_the_refusal(front, server):
    front.show_panel()
    sample(front, server)
    order(server, hold="stock")

    def after_another(route):
        start(server)
        route.continue_()

    front.page.route("**/distri/compare", after_another, times=1)
    front.button(COMPARE).click()
    expect(front.panel.get_by_role("alert")).to_contain_text("A comparison is already")
    front.button("Cancel").click()
    assert outcome(server)["state"] == "cancelled"
