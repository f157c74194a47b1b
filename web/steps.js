// Step times, the share of them spent waiting on the links, and the steps that a cache skipped.

import { box, element, row, section } from "./elements.js";
import { duration, percent } from "./format.js";

const MOST_COLUMNS = 60;

const total = (steps, field) => steps.reduce((sum, step) => sum + step[field], 0);
const share = (part, whole) => (whole > 0 ? Math.min(1, part / whole) : 0);

function median(steps) {
  const times = steps.map((step) => step.seconds).sort((a, b) => a - b);
  return times[Math.floor((times.length - 1) / 2)];
}

function column({ step, seconds, waiting, skipped }, longest) {
  const detail = skipped ? "skipped" : `${duration(waiting)} waiting`;
  return element(
    "div",
    {
      class: skipped ? "distri-skipped" : "distri-computing",
      title: `Step ${step + 1}: ${duration(seconds)}, ${detail}`,
      style: { height: percent(share(seconds, longest)) },
    },
    !skipped &&
      element("div", {
        class: "distri-waiting",
        style: { height: percent(share(waiting, seconds)) },
      }),
  );
}

const key = (name) => box("", box(`distri-swatch distri-${name}`), name);

export function stepsView({ steps, waiting_is, split }) {
  const drawn = steps.slice(-MOST_COLUMNS);
  const longest = Math.max(...drawn.map((step) => step.seconds));
  const computed = steps.filter((step) => !step.skipped);
  const skipped = steps.length - computed.length;
  const waiting = share(total(steps, "waiting"), total(steps, "seconds"));
  const hasLinks = split.length > 0 || waiting > 0; // A run in ComfyUI has no workers.
  return section(
    drawn.length < steps.length ? `Steps (the last ${drawn.length} are drawn)` : "Steps",
    box("distri-chart", drawn.map((step) => column(step, longest))),
    box(
      "distri-legend distri-muted",
      key("computing"),
      hasLinks && key("waiting"),
      skipped && key("skipped"),
    ),
    row(steps.length === 1 ? "1 step" : `${steps.length} steps`, duration(total(steps, "seconds"))),
    computed.length && row("Median computed step", duration(median(computed))),
    hasLinks && row(`Waiting on links (${waiting_is})`, percent(waiting)),
    skipped && row("Skipped", `${skipped} of ${steps.length}`),
  );
}
