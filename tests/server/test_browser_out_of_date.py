"""The panel of a ComfyUI that hangs, stops and starts again. This file has a server of its own."""

import re
from contextlib import contextmanager

import psutil
import pytest

from support.browser import LOOKS, Frontend, chromium
from support.server import Server
from support.workflows import sequence, workflow_of

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("comfy"), pack_name="my-distri.v2") as server:
        yield server


@pytest.fixture(scope="module")
def frontend(own_server):
    with chromium() as browser:
        yield Frontend(browser, own_server)


@pytest.fixture
def sampling(frontend, own_server, hold):
    """The page, while a run is held in its second step."""

    def held(graph, model):
        return graph.add("HoldsInStep", model=model, step=2, path=str(hold))

    own_server.reset()
    frontend.reset()
    frontend.show_panel()
    hold.touch()
    workflow = workflow_of("wan-small", model=held, sampler=(("steps", 4),))
    own_server.submit(own_server.graph(workflow, [sequence(2)]))
    expect_alive(frontend)
    return frontend


@contextmanager
def hanging(server):
    process = psutil.Process(server.process.pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@contextmanager
def stopped(server):
    server.__exit__()
    try:
        yield
    finally:
        server.__enter__()


def expect_alive(page):
    expect(page.part("outcome")).to_have_text(["At step 2 of 4"] * 2)
    expect(page.part("state")).to_have_text(["sampling"] * 2)
    expect(page.button("Stop workers")).to_be_enabled()
    expect(page.panel.locator("[role=alert], .distri-stale")).to_have_count(0)


def expect_out_of_date(page, cause):
    for look in LOOKS:
        page.take_look(look)
        alert = page.panel.get_by_role("alert")
        expect(alert).to_contain_text(f"ComfyUI does not answer ({cause})")
        expect(alert).to_contain_text(re.compile(r"All below is out of date: it is from \d+:\d\d"))
        expect(page.part("state")).to_have_text(["unknown"] * 2)
        expect(page.part("outcome")).to_have_text(["Last seen at step 2 of 4"] * 2)
        alive = "button:enabled, [role=progressbar], .distri-busy"
        expect(page.panel.locator(alive)).to_have_count(0)
        # All but the header and the notice lies within what is greyed.
        expect(page.panel.locator("> *")).to_have_count(3)
        expect(page.part("stale")).to_have_css("filter", "grayscale(1)")
        page.check_look()


def test_a_server_that_hangs_is_out_of_date_until_it_goes_on(sampling, own_server):
    with hanging(own_server):
        expect_out_of_date(sampling, "nothing for 5 s")
    expect_alive(sampling)


def test_a_stopped_server_is_out_of_date_until_it_has_started_again(sampling, own_server):
    with stopped(own_server):
        expect_out_of_date(sampling, "no connection")
    expect(sampling.panel).to_contain_text("No runs yet")
    expect(sampling.panel.locator("[role=alert], .distri-stale, .distri-worker")).to_have_count(0)
    own_server.sample(workflow_of("wan-small"), sequence(2))
    expect(sampling.part("run")).to_contain_text("Finished 2 steps")
