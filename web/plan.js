// The plan in force: what it is, why, and how it runs.

import { box, row, section } from "./elements.js";
import { splitView } from "./split.js";

export const planView = (run) =>
  section(
    run.running ? "Plan" : "Plan of the last run",
    box(
      "distri-row",
      box("distri-strong", run.plan),
      box("distri-tag", run.exact ? "exact" : "approximate"),
      proofTag(run),
    ),
    box("distri-muted", run.model),
    // After a fallback the warning begins with the reason.
    run.reason && !run.warning?.includes(run.reason) && box("", run.reason),
    run.verified === false && box("distri-notice", run.proof),
    run.warning && box("distri-notice", run.warning),
    usesWorkers(run) && splitView(run),
    run.predicted_speedup && row("Predicted speed-up", `${run.predicted_speedup.toFixed(1)}×`),
    usesWorkers(run) && pathView(run),
  );

const usesWorkers = ({ split }) => split.length > 0;

// Until a call is split there is nothing to prove, and `verified` is null.
function proofTag({ verified, proof }) {
  if (typeof verified !== "boolean") return null;
  const tag = box("distri-tag", verified ? "verified" : "not verified");
  tag.title = proof;
  return tag;
}

function pathView({ fast_path, eager_because, running }) {
  if (fast_path) return row("Fast path", "on, with CUDA graphs");
  if (!eager_because) return !running && row("Fast path", "off");
  return [row("Fast path", "off"), box("distri-muted", `Eager, because ${eager_because}.`)];
}
