// The recent runs, newest first, with bars of their step times, so that plans can be compared.

import { bar, box, element, fold, section } from "./elements.js";
import { counted, moment, perStep } from "./format.js";
import { errorView, warningView } from "./notices.js";
import { outcomeView, planView, warningsOf } from "./run.js";
import { exactness, whoWorked } from "./words.js";

const STEP_TIME = "The time of a typical step, without loading. Shorter is faster.";

function entryView(run, slowest, isStale) {
  const { id, seconds_per_step: seconds, error } = run;
  const warnings = warningsOf(run);
  const { elsewhere } = exactness(run);
  const notes = [...run.approximations, elsewhere].filter(Boolean);
  const contents = [
    error && "Error",
    warnings.length && counted(warnings.length, "warning"),
    notes.length && "Approximate",
  ].filter(Boolean);
  return element(
    "li",
    { key: `run ${id} at ${run.started}` },
    box(
      "distri-row",
      box("distri-strong", whoWorked(run)),
      seconds && element("div", { class: "distri-strong", title: STEP_TIME }, perStep(seconds)),
    ),
    seconds && slowest && bar(0, seconds / slowest, STEP_TIME),
    planView(run),
    box(
      "distri-row",
      outcomeView(run, isStale),
      element("div", { class: "distri-muted", title: moment(run.started) }, `Run ${id}`),
    ),
    contents.length &&
      fold(
        contents.join(" · "),
        error && errorView(error),
        warnings.map(warningView),
        notes.map((note) => box("", note)),
      ),
  );
}

export function recentRunsView(runs, isStale) {
  const times = runs.map((run) => run.seconds_per_step).filter(Boolean);
  const slowest = times.length > 1 && Math.max(...times); // A single bar would compare nothing.
  const entries = runs.map((run) => entryView(run, slowest, isStale)).reverse();
  return section("runs", "Recent runs", element("ol", {}, entries));
}
