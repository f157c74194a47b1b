// One run: what it gained, how far it got, and below that its plan and how that ran.

import { box, element, fold, muted, progressBar, row, section, tag } from "./elements.js";
import { duration, perStep } from "./format.js";
import { errorView, warningView } from "./notices.js";
import { splitView } from "./split.js";
import { stepsView } from "./steps.js";
import { baseline, earlierRuns, exactness, headline, outcome, usesWorkers } from "./words.js";

const COVERS = "This covers what Distri did in this run, and not what other nodes did.";
const FAST_PATH = "On the fast path, each step is replayed as a CUDA graph. Otherwise it is eager.";

/** `isEarlier` means that a later prompt has begun, and has made no run. */
export function runView({ run, runs, comparison }, { isEarlier, isStale }) {
  const title = isEarlier ? "An earlier run" : run.running && !isStale ? "This run" : "Last run";
  // Where no second card helped, the reason is the answer that the user has come for.
  const leadsWithReason = run.devices.length === 1;
  // After a fallback a warning begins with the reason.
  const reason = run.reason && !run.warning?.includes(run.reason) && box("", run.reason);
  const others = earlierRuns(run, runs);
  return section(
    "run",
    [title, run.id && element("span", { class: "distri-muted" }, `Run ${run.id}`)],
    headlineView(run, comparison),
    planView(run),
    progressView(run, isStale),
    run.error && errorView(run.error),
    warningsOf(run).map(warningView),
    isPredictionOutdated(run) && muted("The measured figure counts, and not the prediction."),
    leadsWithReason && reason,
    run.split.length > 1 && run.split.some(({ idle }) => !idle) && splitView(run),
    exactnessView(run),
    others && box("", others),
    (run.steps.length || (reason && !leadsWithReason)) &&
      fold(
        "Details",
        !leadsWithReason && reason,
        run.steps.length && [stepsView(run), usesWorkers(run) && pathView(run)],
      ),
  );
}

export function warningsOf({ warnings, warning, verified, proof }) {
  return verified === false && !warning?.includes(proof) ? [proof, ...warnings] : warnings;
}

/** A run keeps its warning of a predicted loss, though a comparison has since found none. */
const isPredictionOutdated = ({ predicted_speedup, measured_speedup, warning }) =>
  warning && predicted_speedup && predicted_speedup < 0.95 && measured_speedup >= 0.95;

function headlineView(run, comparison) {
  const { text, basis } = headline(run, comparison);
  const hint = {
    measured: `A comparison has timed this plan against stock ComfyUI on ${baseline(run.devices)}.`,
    predicted: "The planner expects this against one worker. Compare with one card to measure it.",
  }[basis];
  return box("distri-headline", text, basis && [" ", tag(basis, hint)]);
}

export function planView({ devices, plan, model }) {
  const text = [devices.length && plan, model].filter(Boolean).join(" · ");
  return text && muted(text);
}

export function outcomeView(run, isStale) {
  const title = `${duration(run.seconds)} in all, with any loading`;
  const classes = `distri-outcome distri-${run.outcome}`;
  return element("div", { class: classes, title }, outcome(run, isStale));
}

function progressView(run, isStale) {
  const { step, total_steps, seconds_per_step: seconds } = run;
  return [
    box("distri-row", outcomeView(run, isStale), seconds && box("", perStep(seconds))),
    run.running && !isStale && total_steps && progressBar(step / total_steps, "Steps"),
  ];
}

function exactnessView(run) {
  const { label, sentences, elsewhere } = exactness(run);
  // Until a call is split there is nothing to prove, and `proof` is null.
  const proof = run.proof && tag(run.verified ? "verified" : "not verified", run.proof);
  return [
    label && box("distri-tags", tag(label, COVERS), proof),
    sentences.map((sentence) => box("", sentence)),
    elsewhere && warningView(elsewhere),
  ];
}

const pathView = ({ fast_path, eager_because }) => [
  row("Fast path", fast_path ? "on, with CUDA graphs" : "off", FAST_PATH),
  eager_because && muted(`It is off because ${eager_because}.`),
];
