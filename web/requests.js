// The pack's routes. Each answers with the status.

import { api } from "../../scripts/api.js";

// A server that hangs never refuses a request, so only a time limit shows that it is gone.
const STATUS_SECONDS = 5;
const ACTION_SECONDS = 60;

/** The server has understood a request and turned it down. The message is for the user. */
export class Refusal extends Error {}

// After an update, ComfyUI serves these files at once, but runs the old routes until it restarts.
function completed({ run, ...status }) {
  const ofOldRun = run && {
    outcome: run.running ? "running" : "finished",
    step: run.steps.length,
    seconds: run.steps.reduce((sum, step) => sum + step.seconds, 0),
    devices: run.split.map(({ device }) => device),
    warnings: run.warning ? [run.warning] : [],
    approximations: run.exact ? [] : ["The plan is approximate."],
  };
  const cannot_compare = "Restart ComfyUI, to finish the update of Distri.";
  const ofOldStatus = { runs: [], warnings: [], joined: [], cannot_compare };
  return { ...ofOldStatus, ...status, run: run && { ...ofOldRun, ...run } };
}

async function ask(route, method, seconds) {
  const signal = AbortSignal.timeout(1000 * seconds);
  try {
    const response = await api.fetchApi(route, { method, signal });
    if (response.status === 409) throw new Refusal((await response.json()).error);
    if (!response.ok) throw new Error(`${response.status} ${response.statusText}`.trim());
    return completed(await response.json());
  } catch (error) {
    if (signal.aborted) throw new Error(`nothing for ${seconds} s`);
    throw error instanceof TypeError ? new Error("no connection") : error;
  }
}

export const getStatus = () => ask("/distri/status", "GET", STATUS_SECONDS);

export const post = (route) => ask(route, "POST", ACTION_SECONDS);
