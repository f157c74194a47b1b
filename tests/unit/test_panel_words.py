"""The panel's sentences are true for every kind of plan and outcome. Node.js runs their module."""

import json
import shutil
import subprocess

import pytest

from environment import ROOT
from parallel_core.runtime.host.status_keys import NO_PLAN, STOCK_COMFYUI, RunStatus
from support.statuses import comparison_of, run_on

FOUR = "cuda:0 cuda:1 cuda:2 cuda:3"
SHARE = "2 cards share each picture"
ALONE = "One card does all the work"
_CALLER = """
import { readFileSync } from "node:fs";
import * as words from "./words.js";
const [name, calls] = JSON.parse(readFileSync(0, "utf8"));
console.log(JSON.stringify(calls.map((call) => words[name](...call))));
"""


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """`words(name, calls)` returns what that function gives for each list of arguments."""
    if not (node := shutil.which("node")):
        pytest.skip("needs Node.js on PATH")
    folder = shutil.copytree(ROOT / "web", tmp_path_factory.mktemp("panel") / "web")
    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "caller.js").write_text(_CALLER)

    def call(name, calls):
        given = json.dumps([name, list(calls)]).encode()
        return json.loads(subprocess.check_output([node, folder / "caller.js"], input=given))

    return call


def test_the_made_up_run_has_the_keys_of_a_real_one():
    assert set(run_on()) == set(RunStatus.__annotations__)


def test_the_first_sentence_says_who_shares_what(words):
    sentences = {
        SHARE: run_on(),
        "2 cards each make their own pictures": run_on(degrees={"batch": 2}),
        f"{SHARE}, one prompt each": run_on(degrees={"cfg": 2}),
        f"{SHARE} and pool their memory": run_on(degrees={"tp": 2}),
        "4 cards share each picture": run_on(FOUR, {"cfg": 2, "ring": 2}),
        "4 cards work in 2 groups, each on its own pictures": run_on(FOUR, {"batch": 2, "cfg": 2}),
        ALONE: run_on("cuda:0"),
        f"{ALONE}, and one is idle": run_on(degrees={"cfg": 2}, idle=[1]),
        f"{SHARE}, and 2 are idle": run_on(FOUR, {"cfg": 2, "ulysses": 2}, idle=[2, 3]),
        "3 cards each make their own pictures, and one is idle": run_on(FOUR, {"batch": 4}, [3]),
        "2 cards share the work, and 2 are idle": run_on(FOUR, {"batch": 2, "cfg": 2}, [1, 3]),
        "2 CPU workers share each picture": run_on("cpu attic/cpu"),
        "2 workers on one card share each picture and the model": run_on("cuda:0 " * 2, {"tp": 2}),
        "3 workers on 2 cards share each picture": run_on("cuda:0 cuda:0 attic/cuda:0"),
        "ComfyUI runs this alone, on one card": run_on("cuda:0", plan=STOCK_COMFYUI, split=[]),
        "2 cards each compute the whole picture": run_on(unsplit_fraction=1),
        "The run did not get under way": run_on(idle=[0, 1], outcome="cancelled", step=1),
        "Choosing a plan": run_on("", plan=NO_PLAN, running=True),
    }
    assert words("sharing", ([run] for run in sentences.values())) == list(sentences)


def test_a_figure_is_measured_or_predicted_and_a_loss_is_called_slower(words):
    predicted = run_on(predicted_speedup=1.9)
    never_called = run_on(idle=[0, 1], outcome="cancelled", step=0)
    too_large = comparison_of(gain=None, stock_is="too large")
    cases = [
        ([run_on()], SHARE, None),
        ([predicted], f"{SHARE}: 1.9 times as fast", "predicted"),
        ([predicted | {"measured_speedup": 1.5}], f"{SHARE}: 1.5 times as fast", "measured"),
        ([predicted, comparison_of()], f"{SHARE}: 1.7 times as fast", "measured"),
        ([predicted, comparison_of(run_id=7)], f"{SHARE}: 1.9 times as fast", "predicted"),
        ([predicted, too_large], f"{SHARE}: this does not fit one card", "measured"),
        ([predicted | {"outcome": "failed"}], SHARE, None),
        ([predicted | {"unsplit_fraction": 0.3}], SHARE, None),
        ([never_called | {"measured_speedup": 1.5}], "The run did not get under way", None),
        ([run_on(measured_speedup=1.02)], f"{SHARE}: about as fast as one card", "measured"),
        (
            [run_on(predicted_speedup=0.78)],
            f"{SHARE}: slower than one card, at 0.8 times its speed",
            "predicted",
        ),
        ([run_on(idle=[1], predicted_speedup=1.9)], f"{ALONE}, and one is idle", None),
        (
            [run_on("cuda:0", measured_speedup=1.3)],
            f"{ALONE}: 1.3 times as fast as stock ComfyUI",
            "measured",
        ),
    ]
    expected = [{"text": text, "basis": basis} for _, text, basis in cases]
    assert words("headline", (call for call, *_ in cases)) == expected


def test_each_outcome_names_its_step(words):
    at_seven = {"step": 7, "total_steps": 200}
    calls = {
        "At step 7 of 200": [run_on(outcome="running", **at_seven)],
        "Last seen at step 7 of 200": [run_on(outcome="running", **at_seven), True],
        "Cancelled at step 7 of 200": [run_on(outcome="cancelled", **at_seven)],
        "Failed at step 7": [run_on(outcome="failed", step=7, total_steps=None)],
        "Failed before the first step": [run_on(outcome="failed", step=0)],
        "Finished 20 steps in 14.2 s": [run_on()],
    }
    assert words("outcome", calls.values()) == list(calls)


def test_the_label_follows_what_the_run_did_and_not_what_its_plan_allows(words):
    runs = [
        run_on(skipped_elsewhere=6, step=10),
        run_on(exact=False),
        run_on(exact=False, running=True),
        run_on(exact=False, approximations=["It skipped."]),
        run_on(outcome="failed", step=0),
    ]
    found = words("exactness", ([run] for run in runs))
    verdicts = ("exact", "exact", "exact so far", "approximate")
    assert [own["label"] for own in found] == [*(f"Distri's split: {v}" for v in verdicts), None]
    assert "skipped 6 of 10 steps, so the result is approximate" in found[0]["elsewhere"]
    assert found[1]["elsewhere"] is None and found[3]["sentences"] == ["It skipped."]


def test_the_last_sampler_of_a_prompt_does_not_speak_for_the_earlier_ones(words):
    last, start = run_on(id=3, warnings=["Both."]), "The same prompt has"
    cases = {
        None: [run_on(prompt_id="another")],
        f"{start} an earlier run. See Recent runs.": [run_on(warnings=["Both."])],
        f"{start} earlier runs, with an approximate result and other warnings. See Recent runs.": [
            run_on(skipped_elsewhere=2),
            run_on(id=2, warnings=["Its own."]),
        ],
    }
    assert words("earlierRuns", ([last, [*runs, last]] for runs in cases.values())) == list(cases)
