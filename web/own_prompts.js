// Follows the prompts that this page queues, so that a plan line goes to the workflow that ran.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { drawLines } from "./plan_line.js";
import { getStatus } from "./requests.js";
import { sharing } from "./words.js";

// Copies of a workflow have the same ids, so only the front end's object for a tab tells them
// apart. It keeps its own map from prompts to those objects out of an extension's reach.
const prompts = new Map();
const linesByWorkflow = new WeakMap();
let submitted = Promise.resolve();

const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;

function linesOf(workflow) {
  if (!linesByWorkflow.has(workflow)) linesByWorkflow.set(workflow, new Map());
  return linesByWorkflow.get(workflow);
}

function draw() {
  if (activeWorkflow()) drawLines(app.graph, linesOf(activeWorkflow()));
}

/** The ids of the nodes that an output depends on. A prompt also lists those that lead nowhere. */
function usedNodes(nodes) {
  const isOutput = (id) => LiteGraph.getNodeType(nodes[id].class_type)?.nodeData?.output_node;
  const used = new Set(Object.keys(nodes).filter(isOutput));
  for (const id of used) {
    const links = Object.values(nodes[id]?.inputs ?? {}).filter(Array.isArray);
    for (const [source] of links) used.add(String(source));
  }
  return used;
}

function noteSubmissions() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, prompt, ...more) {
    const workflow = activeWorkflow();
    const answer = queuePrompt.call(this, number, prompt, ...more);
    const noted = Promise.resolve(answer).then(({ prompt_id }) => {
      prompts.set(prompt_id, { workflow, used: usedNodes(prompt.output) });
    });
    submitted = Promise.allSettled([submitted, noted]).then(() => {});
    return answer;
  };
}

/** A prompt's first events can overtake the answer that gives its id, so they wait for that. */
function listen(event, handle) {
  api.addEventListener(event, async ({ detail }) => {
    await submitted;
    // Between an update of the pack and ComfyUI's restart, the plan's event has no id.
    const prompt = "prompt_id" in detail ? prompts.get(detail.prompt_id) : onScreen();
    if (prompt?.workflow) await handle(linesOf(prompt.workflow), detail, prompt);
  });
}

const onScreen = () => ({ workflow: activeWorkflow() });

/** Put the user's words before the plan. Only the end of a run shows whether a card has idled. */
async function addLeads(lines) {
  const open = [...lines.values()].filter(({ runId }) => runId);
  if (!open.length) return;
  const status = await getStatus().catch(() => null);
  for (const line of open) {
    // A run's id alone would not do, as ids start again with the server.
    const isOwn = (run) => run?.id === line.runId && run.prompt_id === line.promptId;
    const run = [status?.run, ...(status?.runs ?? [])].find(isOwn);
    if (run?.devices.length) line.lead = sharing(run);
    if (run && !run.running) line.runId = null;
  }
  draw();
}

export function followPrompts() {
  noteSubmissions();
  listen("execution_start", (lines, _, { used }) => {
    for (const id of lines.keys()) if (!used?.has(id)) lines.delete(id);
    draw();
  });
  listen("distri.plan", async (lines, { nodes, text, run_id, prompt_id }) => {
    for (const id of nodes) lines.set(String(id), { text, runId: run_id, promptId: prompt_id });
    draw();
    await addLeads(lines);
  });
  // The failure may have come before any plan, and an earlier plan must not stand for this prompt.
  listen("execution_error", (lines, { prompt_id }) => {
    for (const [id, line] of lines) if (line.promptId !== prompt_id) lines.delete(id);
    draw();
  });
  for (const end of ["execution_success", "execution_error", "execution_interrupted"]) {
    listen(end, (lines, { prompt_id }) => {
      prompts.delete(prompt_id);
      return addLeads(lines);
    });
  }
  api.addEventListener("graphChanged", draw);
  // A change of tab, and an undo, build all nodes anew and then open the workflow.
  app.extensionManager.workflow.$onAction(({ name, after }) => {
    if (name === "openWorkflow") after(draw);
  });
}
