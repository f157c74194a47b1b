// A picture of the split: a row for each worker, with its part of the batch, image and weights.

import { bar, box, element } from "./elements.js";
import { percent } from "./format.js";

export function splitView({ split, degrees }) {
  const parts = {
    ...(degrees.batch > 1 && { Pictures: ({ pictures }) => pictures }),
    Prompts: ({ half }) => [half / degrees.cfg, (half + 1) / degrees.cfg],
    Image: ({ tokens }) => tokens,
    Weights: ({ weights }) => weights,
  };
  const cells = (worker) => [
    box("", `${worker.rank}`, element("span", {}, ` · ${worker.device}`)),
    ...Object.entries(parts).map(([name, partOf]) => {
      const [from, to] = partOf(worker);
      return bar(from, to, `${name}: ${percent(from)} to ${percent(to)}`);
    }),
  ];
  const headings = ["", ...Object.keys(parts)].map((name) => box("distri-muted", name));
  const view = box("distri-split", headings, split.flatMap(cells));
  view.style.setProperty("--parts", Object.keys(parts).length);
  return view;
}
