// The line at the foot of a node that names the plan of its last run.

import { box } from "./elements.js";

const NAME = "distri_plan";
const HEIGHT = 24;
const MUTED = 2;
const BYPASSED = 4;

const nodesWithLine = new Set();

/** "5:3" is node 3 inside the subgraph of node 5. A node that is switched off is not found. */
function findNode(root, executionId) {
  let node = { subgraph: root };
  for (const id of String(executionId).split(":")) {
    node = node.subgraph?.getNodeById(id);
    if (!node || [MUTED, BYPASSED].includes(node.mode)) return null;
  }
  return node;
}

const lineOf = (node) => node.widgets?.find(({ name }) => name === NAME);

// A widget shows on the canvas and in Nodes 2.0 alike, and gets room of its own. It is added last,
// so that the others keep their positions in `widgets_values`.
function addLine(node) {
  const widget = node.addDOMWidget(NAME, NAME, box("distri-plan-line"), {
    serialize: false, // keeps it out of the API prompt
    margin: 2,
    getMinHeight: () => HEIGHT,
    getMaxHeight: () => HEIGHT,
  });
  widget.serialize = false; // and this, out of the saved workflow
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  nodesWithLine.add(node);
  return widget;
}

function removeLine(node) {
  nodesWithLine.delete(node);
  if (lineOf(node)) node.removeWidget(lineOf(node));
  node.setDirtyCanvas(true, true);
}

/** Show these lines, by execution id, and no others. */
export function drawLines(root, lines) {
  const wanted = new Map();
  for (const [id, line] of lines) {
    const node = findNode(root, id);
    // The user may have put another node in its place since.
    if (node?.comfyClass?.startsWith("Distri")) wanted.set(node, line);
  }
  for (const node of nodesWithLine) if (!wanted.has(node)) removeLine(node);
  for (const [node, { lead, text }] of wanted) {
    const { element } = lineOf(node) ?? addLine(node);
    const whole = lead ? `${lead} · ${text}` : text;
    if (element.textContent === whole) continue;
    element.textContent = whole;
    element.title = `Last run: ${whole}`;
    node.setDirtyCanvas(true, true);
  }
}
