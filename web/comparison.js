// Compare with one card: its button, its progress, its result and its report.

import { bar, box, button, element, fold, muted, progressBar, section } from "./elements.js";
import { capitalised, counted, gigabytes, perStep } from "./format.js";
import { alertView, errorView } from "./notices.js";
import { baseline, difference, speed, whoWorked } from "./words.js";
import { workerName } from "./workers.js";

const COMPARE = "Times a few steps of this run under its plan, and as stock ComfyUI runs them.";
const STREAMED = "The model does not fit one card, so stock ComfyUI streamed weights from RAM.";
const REPORT = "Copies the cards, versions, plan and figures. It has no prompt, path or user name.";

/** `page` holds what only the page knows: see `createPanel`. */
export function comparisonView(status, page) {
  const { comparison, cannot_compare, run } = status;
  const state = comparison?.state;
  const isUnderWay = state === "queued" || state === "running";
  const isOff = page.isStale || page.isAsking;
  const refusal = page.refusals.compare ?? page.refusals.cancel;
  // One that waits in the queue takes whichever run is the last when its turn comes.
  const hasRun = state !== "queued" && comparison?.run_id;
  const isOfEarlierRun = hasRun && (comparison.run_id !== run?.id || page.isEarlier);
  const compared = status.runs.find(({ id }) => id === comparison?.run_id);
  const which = `${isOfEarlierRun ? "Of an earlier run: run" : "Of run"} ${comparison?.run_id}`;
  return section(
    "comparison",
    ["Comparison", hasRun && element("span", { class: "distri-muted" }, which)],
    isUnderWay && progressView(comparison, page.isStale),
    state === "cancelled" && box("", comparison.message ?? "The comparison was cancelled."),
    state === "failed" && errorView(`The comparison failed. ${comparison.message}`),
    state === "finished" && comparison.message && box("", comparison.message),
    comparison?.result && resultView(comparison.result, compared),
    box(
      "distri-buttons",
      button("compare", "Compare with one card", {
        class: !comparison?.result || isOfEarlierRun ? "distri-primary" : "",
        title: cannot_compare ?? COMPARE,
        disabled: isOff || isUnderWay || Boolean(cannot_compare),
      }),
      isUnderWay && button("cancel", "Cancel", { disabled: isOff }),
      comparison?.report && button("copy", "Copy report", { title: REPORT, disabled: isOff }),
    ),
    page.copied && element("div", { role: "status" }, page.copied),
    refusal && alertView(refusal),
    !isUnderWay && hintView(status, page, refusal),
    comparison?.report && fold("Report", element("pre", {}, comparison.report)),
  );
}

function hintView({ cannot_compare, comparison, run }, { isEarlier }, refusal) {
  if (cannot_compare) {
    return ![refusal, comparison?.message].includes(cannot_compare) && muted(cannot_compare);
  }
  if (!run || comparison?.run_id === run.id) return null;
  return muted(isEarlier ? COMPARE.replace("this run", `run ${run.id}`) : COMPARE);
}

function progressView({ state, stage, progress }, isStale) {
  if (isStale) return box("", "A comparison had begun. Its outcome is not known.");
  if (state === "queued") return box("", "Waiting for its turn in ComfyUI's queue");
  return [box("", stage), progressBar(progress, "Comparison")];
}

/** `run` is the compared run, unless that is no longer among the recent ones. */
function resultView(result, run) {
  const { plan, steps, seconds_per_step: seconds, gain, stock_is, peak_memory, notes } = result;
  const against = baseline(peak_memory.map(({ device }) => device));
  const slowest = Math.max(seconds.plan, seconds.stock ?? 0);
  const side = (who, how, time) =>
    box(
      "distri-side",
      box(
        "distri-row",
        box("", who, element("span", { class: "distri-muted" }, ` · ${how}`)),
        box("distri-strong", time ? perStep(time) : "does not fit"),
      ),
      time && bar(0, time / slowest, "Shorter is faster."),
    );
  const other = run?.working_cards === 1 ? "stock ComfyUI" : against;
  const verdict = gain ? speed(gain, other, true) : `too large for ${against}`;
  const title = `Measured over ${counted(steps, "step")} on each side, after a warm-up`;
  return box(
    "distri-stack distri-result",
    element("div", { class: "distri-strong", title }, capitalised(verdict)),
    side(run ? whoWorked(run) : "With Distri", plan, seconds.plan),
    side(capitalised(against), "stock ComfyUI", seconds.stock),
    stock_is === "streamed" && box("", STREAMED),
    memoryView(peak_memory),
    result.difference !== null && box("", difference(result.difference)),
    notes.length && fold("What these figures cover", notes.map((note) => box("", note))),
  );
}

function memoryView(peaks) {
  const devices = peaks.map(({ device }) => device);
  const line = (cell, title, ...texts) =>
    element("tr", { title }, texts.map((text) => element(cell, {}, text)));
  const amount = (bytes) => (bytes ? `${gigabytes(bytes)} GB` : "–");
  return element(
    "table",
    {},
    line("th", null, "Peak memory", "Distri", "Stock"),
    peaks.map(({ device, name, plan, stock }, rank) =>
      line("td", name, workerName({ rank, device }, devices), amount(plan), amount(stock)),
    ),
  );
}

/** Copy the report that `panel` shows, and return a sentence on how that went. */
export async function copyReport(panel) {
  const report = panel.querySelector(".distri-comparison pre");
  try {
    await navigator.clipboard.writeText(report.textContent);
    return "Copied.";
  } catch {
    // A page that comes over plain http from another machine has no `navigator.clipboard`.
    report.closest("details").open = true;
    getSelection().selectAllChildren(report);
    return document.execCommand("copy") ? "Copied." : "The report is selected. Press Ctrl+C.";
  }
}
