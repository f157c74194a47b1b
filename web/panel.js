// The sidebar panel: it asks the server for its status, and keeps the views up to date.

import { comparisonView, copyReport } from "./comparison.js";
import { box, button, element, redraw, section } from "./elements.js";
import * as notices from "./notices.js";
import { repeatWhileVisible } from "./polling.js";
import { recentRunsView } from "./recent_runs.js";
import { getStatus, post, Refusal } from "./requests.js";
import { runView } from "./run.js";
import { workersView } from "./workers.js";

const STOP_HINT = "Frees the workers' memory. A run in progress fails; the next starts new ones.";
const MESSAGE_MS = 8000;
const ACTIONS = {
  stop: { route: "/distri/stop", failure: "The workers were not stopped" },
  compare: { route: "/distri/compare", failure: "The comparison was not started" },
  cancel: { route: "/distri/compare/cancel", failure: "The comparison was not cancelled" },
};

function statusView(status, page) {
  const { run, runs, last_prompt, last_error, workers, joined, warnings } = status;
  const { isStale } = page;
  const isEarlier = notices.hasNoRun(last_prompt, run);
  // A run that has no part in the last prompt's result is left to the list.
  const showsRun = run && (!isEarlier || ["cached", "pending"].includes(last_prompt.distri));
  const repeatsError = showsRun && last_error?.message === run.error;
  return box(
    isStale ? "distri-stale" : "",
    isEarlier && notices.promptView(last_prompt, isStale),
    last_error && !repeatsError && notices.lastErrorView(last_error),
    showsRun && runView(status, { isEarlier, isStale }),
    warnings.length && notices.promptWarningsView(warnings),
    !run && notices.emptyView(),
    comparisonView(status, { ...page, isEarlier }),
    (workers.length || joined.length || run) && workersView(status, isStale),
    runs.length && recentRunsView(runs, isStale),
  );
}

function panelView({ status, answeredAt, silence, ...rest }) {
  const page = { ...rest, isStale: Boolean(silence) };
  const disabled = page.isStale || page.isAsking || !status?.workers.length;
  const stop = button("stop", "Stop workers", { title: STOP_HINT, disabled });
  return box(
    "distri-panel",
    element("header", {}, element("h2", {}, "Distri"), stop),
    silence && notices.silenceView(silence, answeredAt),
    page.refusals.stop && section("refusal", null, notices.alertView(page.refusals.stop)),
    status && statusView(status, page),
  );
}

export function createPanel() {
  const state = {
    status: null,
    answeredAt: null,
    silence: null, // This says why the last request for the status has failed.
    isAsking: false, // A button's request is under way.
    refusals: {}, // These say, by action, why the last button's request has failed.
    copied: null,
  };
  const root = panelView(state);
  let actionsAnswered = 0;
  let messageTimer;

  function update(changes) {
    redraw(root, panelView(Object.assign(state, changes)));
  }

  const answered = (status) => ({ status, answeredAt: Date.now() / 1000, silence: null });

  /** Show the answer to a click for a while. It would not stay true for long. */
  function tell(message) {
    clearTimeout(messageTimer);
    update({ refusals: {}, copied: null, ...message });
    messageTimer = setTimeout(() => update({ refusals: {}, copied: null }), MESSAGE_MS);
  }

  async function refresh() {
    const earlier = actionsAnswered;
    const changes = await getStatus().then(answered, ({ message }) => ({ silence: message }));
    // A button's answer that has overtaken this one is the newer.
    if (earlier === actionsAnswered) update(changes);
  }

  async function act(action) {
    const { route, failure } = ACTIONS[action];
    tell({ isAsking: true });
    const changes = await post(route).then(answered, (error) => {
      const text = error instanceof Refusal ? error.message : `${failure} (${error.message}).`;
      return { refusals: { [action]: text } };
    });
    actionsAnswered += 1;
    tell({ isAsking: false, ...changes });
  }

  root.addEventListener("click", async ({ target }) => {
    const { action } = target.dataset;
    if (action === "copy") tell({ copied: await copyReport(root) });
    else if (action) await act(action);
  });
  repeatWhileVisible(root, refresh);

  return {
    // ComfyUI calls this whenever it redraws the sidebar, and packs' tabs share the container.
    show(container) {
      if (root.parentNode !== container) container.replaceChildren(root);
    },
    hide: () => root.remove(),
  };
}
