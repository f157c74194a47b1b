// Step times, the share of them spent waiting on the links, and the steps that a cache skipped.

import { box, element, muted, row } from "./elements.js";
import { duration, percent } from "./format.js";

const MOST_COLUMNS = 60;

const total = (steps, field) => steps.reduce((sum, step) => sum + step[field], 0);
const share = (part, whole) => (whole > 0 ? Math.min(1, part / whole) : 0);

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
  const skipped = steps.filter((step) => step.skipped).length;
  const waiting = share(total(steps, "waiting"), total(steps, "seconds"));
  const hasLinks = split.length > 1 || waiting > 0;
  return [
    muted(`Time of each step${drawn.length < steps.length ? `, the last ${drawn.length}` : ""}`),
    box("distri-chart", drawn.map((step) => column(step, longest))),
    box(
      "distri-legend distri-muted",
      key("computing"),
      hasLinks && key("waiting"),
      skipped && key("skipped"),
    ),
    row("In the model", duration(total(steps, "seconds"))),
    hasLinks && row(`Waiting on the link (${waiting_is})`, percent(waiting)),
  ];
}
