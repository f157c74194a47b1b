"""Objects among a model's options: unread ones do no harm, and read ones are never lost."""

import pytest

from comfy_server import PromptFailed
from support.features import with_node
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, auto, sequence, workflow_of

pytestmark = pytest.mark.keeps_models
full = pytest.mark.full
WAN = workflow_of("wan-small")
ULYSSES = [sequence(2)]


def reading(how, guarded=False, by="patch"):
    return WAN.but(model=with_node("ReadNotes", how=how, guarded=guarded, by=by))


def _notes_and_a_patch(graph, model):
    return graph.add("SamplerNotes", model=graph.add("AfterBlocks", model=model))


@pytest.mark.parametrize(
    "split",
    [
        pytest.param(ULYSSES, id="ulysses", marks=pytest.mark.older),
        pytest.param([CFG], id="cfg", marks=full),
        pytest.param([], id="one worker", marks=full),
        pytest.param([auto()], id="auto", marks=full),
    ],
)
def test_unread_objects_do_no_harm_and_read_ones_take_effect(server, split):
    assert server.error(WAN.but(model=with_node("SamplerNotes")), *split) < TOLERANCE
    for workflow in (WAN.but(model=_notes_and_a_patch), reading("search")):
        assert relative_error(server.stock(workflow), server.stock(WAN)) > 10 * TOLERANCE
        assert server.error(workflow, *split) < TOLERANCE
        assert not any(report["unsplit"] for report in server.last_reports())
    assert server.error(WAN, *split) < TOLERANCE


@full
@pytest.mark.parametrize(
    "workflow",
    [reading("get"), reading("copy"), reading("get", by="override"), reading("in", guarded=True)],
    ids=["get", "copy", "override", "only its presence"],
)
def test_each_way_of_reading_equals_stock(server, workflow):
    assert relative_error(server.stock(workflow), server.stock(WAN)) > 10 * TOLERANCE
    assert server.error(workflow, *ULYSSES) < TOLERANCE


@pytest.mark.parametrize(
    ("how", "by"),
    [
        ("search", "patch"),
        *(pytest.param(how, "patch", marks=full) for how in ("get", "copy", "swallow")),
        pytest.param("get", "override", marks=full),
    ],
)
def test_a_read_object_that_cannot_travel_is_refused_by_name(server, how, by):
    with pytest.raises(PromptFailed, match="option pack_notes of ReadNotes, which a patch reads"):
        server.sample(reading(how, guarded=True, by=by), *ULYSSES)
    assert server.error(WAN, *ULYSSES) < TOLERANCE


@pytest.mark.parametrize("where", ["option", pytest.param("argument", marks=full)])
def test_an_object_that_the_model_reads_is_refused_by_name(server, where):
    with pytest.raises(PromptFailed, match="of ObjectForTheModel, an object that the model reads"):
        server.sample(WAN.but(model=with_node("ObjectForTheModel", where=where)), *ULYSSES)
