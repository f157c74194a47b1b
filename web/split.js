// A picture of the split: a row for each worker, with its share of the work and of the model.

import { bar, box, element, muted } from "./elements.js";
import { percent } from "./format.js";
import { workerName } from "./workers.js";

function partsOf({ degrees: { batch, cfg }, split, unsplit_fraction }) {
  // Where one half of CFG parallel idles, the other has all the prompts.
  const halves = new Set(split.filter(({ idle }) => !idle).map(({ half }) => half)).size;
  const prompts = ({ half }) => (halves > 1 ? [half / cfg, (half + 1) / cfg] : [0, 1]);
  const picture = ({ tokens }) => (unsplit_fraction === 1 ? [0, 1] : tokens);
  return [
    batch > 1 && ["Batch", "the batch's pictures", ({ pictures }) => pictures],
    cfg > 1 && ["Prompts", "the prompts, positive and negative", prompts],
    ["Picture", "each picture that it works on", picture],
    ["Model", "the model's weights", ({ weights }) => weights],
  ].filter(Boolean);
}

function shareView([, whole, spanOf], worker) {
  const [from, to] = spanOf(worker);
  return bar(from, to, `${to - from === 1 ? "All" : percent(to - from)} of ${whole}`);
}

export function splitView(run) {
  const { split, devices } = run;
  const parts = partsOf(run);
  const cells = (worker) => [
    element("div", { title: `Rank ${worker.rank}` }, workerName(worker, devices)),
    worker.idle ? box("distri-idle", "idle") : parts.map((part) => shareView(part, worker)),
  ];
  const headings = ["Share of", ...parts.map(([name]) => name)].map((name) => muted(name));
  const view = box("distri-split", headings, split.map(cells));
  view.style.setProperty("--parts", parts.length);
  return view;
}
