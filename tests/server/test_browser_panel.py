"""The panel's polling, and what it makes of answers that a server on the CPU never gives."""

import pytest

from support.browser import MARKUP
from support.statuses import GB, NOTHING, comparison_of, run_on, status_of

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect

STEPS = [
    {"step": 0, "seconds": 2.9, "waiting": 0.5, "skipped": False},
    {"step": 1, "seconds": 0.1, "waiting": 0, "skipped": True},
    {"step": 2, "seconds": 1, "waiting": 0.5, "skipped": False},
]
RUNNING = run_on(
    **{"outcome": "running", "running": True, "step": 3, "steps": STEPS},
    **{"plan": "Ulysses 2 with teacache", "exact": False, "predicted_speedup": 1.84},
    **{"reason": "It fits on each card.", "warning": "A slow link.", "warnings": ["A slow link."]},
    approximations=["The feature cache skipped 1 of 3 steps."],
)


def expect_all(part, *texts):
    for text in texts:
        expect(part).to_contain_text(text)


def test_panel_shows_what_only_gpus_report(page):
    status = status_of(RUNNING, warnings=[f"{MARKUP} decodes on one card."])
    status["workers"][1] |= {"name": None, "state": "dead", "memory": None}
    page.answer_with(json=status)
    expect(page.part("headline")).to_have_text(
        "2 cards share each picture: 1.8 times as fast predicted"
    )
    page.panel.get_by_text("Details").click()
    expect_all(page.part("workers"), "6.0 of 24.0 GB", "dead", "NCCL")
    expect_all(page.part("run"), "At step 3 of 20", "split: approximate", "It fits on each card.")
    expect_all(page.part("run"), "A slow link.", "with CUDA graphs", "(estimated)25%")
    expect_all(page.part("warnings"), f"{MARKUP} decodes on one card.")
    track = page.panel.get_by_title("50% of each picture").last
    whole, part = track.bounding_box(), track.locator("div").bounding_box()
    assert (part["x"] - whole["x"]) / whole["width"] == pytest.approx(0.5, abs=0.02)
    assert part["width"] / whole["width"] == pytest.approx(0.5, abs=0.02)
    page.check_look()


def test_a_comparison_of_cards_shows_its_figures_or_that_one_card_is_too_small(page):
    shown, run = page.part("comparison"), run_on(predicted_speedup=1.9)
    page.answer_with(json=status_of(run, comparison=comparison_of()))
    expect(page.part("headline")).to_have_text(
        "2 cards share each picture: 1.7 times as fast measured"
    )
    expect_all(shown, "2 cards · Ulysses 2600 ms a step", "One card · stock ComfyUI1.02 s a step")
    expect_all(shown, "1.7 times as fast as one card", "very close: 0.4% apart")
    expect_all(shown, "cuda:013.0 GB14.5 GB", "cuda:112.5 GB")
    page.check_look()

    page.answer_with(json=status_of(run, comparison=comparison_of(stock_is="streamed")))
    expect_all(shown, "streamed weights from RAM")

    too_large = comparison_of(
        **{"stock_is": "too large", "gain": None, "difference": None},
        seconds_per_step={"plan": 0.6, "stock": None},
        peak_memory=[{"device": "cuda:0", "name": "RTX 4090", "plan": 13 * GB, "stock": None}],
    )
    page.answer_with(json=status_of(run, comparison=too_large))
    expect_all(shown, "Too large for one card", "stock ComfyUIdoes not fit")
    page.check_look()


def test_a_measured_gain_is_said_to_count_over_a_predicted_loss(front):
    run = run_on(predicted_speedup=0.7, warning="It is slower.", warnings=["It is slower."])
    front.answer_with(json=status_of(run))
    front.show_panel()
    expect_all(front.part("run"), "slower than one card", "It is slower.")
    expect(front.part("run")).not_to_contain_text("measured")
    front.answer_with(json=status_of(run | {"measured_speedup": 1.2}))
    expect_all(front.part("run"), "1.2 times as fast", "The measured figure counts")


def test_markup_in_a_comparison_stays_text(front):
    comparison = comparison_of(plan=MARKUP, notes=[MARKUP]) | {"message": MARKUP, "report": MARKUP}
    front.answer_with(json=status_of(run_on(), comparison=comparison, cannot_compare=f"{MARKUP}."))
    front.show_panel()
    expect(front.part("comparison").get_by_text(MARKUP)).to_have_count(5)
    assert front.panel.locator("img").count() == 0


def test_the_widest_split_fits_a_narrow_sidebar(page):
    run = run_on("cuda:0 cuda:1 attic/cuda:0 attic/cuda:1", {"batch": 2, "cfg": 2}, idle=(2, 3))
    page.answer_with(json=status_of(run, comparison=comparison_of()))
    expect(page.part("idle")).to_have_count(2)
    page.panel.evaluate("panel => (panel.parentElement.style.width = '220px')")
    page.check_look()
    assert page.part("split").locator(".distri-bar").first.bounding_box()["width"] > 20


def test_polling_keeps_the_focus_a_selection_and_an_open_fold(front):
    earlier = run_on(id=1, warning="An old warning.", warnings=["An old warning."])
    status = status_of(RUNNING | {"id": 2}, comparison=comparison_of())
    front.answer_with(json=status | {"runs": [earlier, status["run"]]})
    front.show_panel()
    front.part("runs").locator("summary").last.click()
    front.panel.get_by_text("An old warning.").select_text()
    front.button("Copy report").evaluate("button => button.focus()")

    later = RUNNING | {"id": 3, "step": 4, "warnings": ["One.", "Two."], "seconds_per_step": 2}
    runs = [earlier, status["run"], later]
    front.answer_with(json=status | {"run": later, "runs": runs, "warnings": ["Three."]})
    expect_all(front.panel, "At step 4 of 20", "Three.")
    expect(front.panel.get_by_text("An old warning.")).to_be_visible()
    expect(front.button("Copy report")).to_be_focused()
    assert front.page.evaluate("getSelection().toString()").strip() == "An old warning."


def test_panel_still_works_between_an_update_and_the_restart(front):
    keys = "model plan exact running degrees split reason warning predicted_speedup steps"
    run = {key: RUNNING[key] for key in f"{keys} waiting_is fast_path eager_because".split()}
    front.answer_with(json={"transport": None, "workers": [], "run": run, "last_error": None})
    front.show_panel()
    expect_all(front.panel, "2 cards share each picture", "A slow link.", "Restart ComfyUI")
    front.check_look()


def test_panel_with_nothing_to_show_and_with_no_answer(front):
    front.answer_with(status=502)
    front.show_panel()
    expect(front.panel.get_by_role("alert")).to_contain_text("502")
    front.answer_with(json=NOTHING)
    expect(front.panel).to_contain_text("No runs yet")
    expect(front.panel.locator("[role=alert], button:enabled")).to_have_count(0)
    front.check_look()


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
