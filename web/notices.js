// The panel's messages: nothing yet, a prompt without a run, warnings, errors and no answer.

import { box, element, muted, section } from "./elements.js";
import { moment } from "./format.js";

const PROMPTS_WITHOUT_A_RUN = {
  unused: ["The last prompt did not use Distri", "No Distri node took part in it."],
  decoded: ["The last prompt used Distri only to decode", "No sampler ran with a Distri model."],
  not_reached: ["The last prompt ended before Distri sampled", "It failed, or was cancelled."],
  cached: ["The last prompt needed no new run", "ComfyUI took the result from its cache."],
  pending: ["A prompt has begun", "Distri has not sampled in it yet."],
};

export const warningView = (text) => box("distri-notice", text);

export const errorView = (text) => box("distri-notice distri-error", text);

/** A mistake in one of our nodes counts as a run, though no sampler was reached. */
export const hasNoRun = (prompt, run) =>
  prompt?.distri in PROMPTS_WITHOUT_A_RUN && prompt.prompt_id !== run?.prompt_id;

export function promptView({ distri }, isStale) {
  const [title, cause] = PROMPTS_WITHOUT_A_RUN[distri];
  const isUnknown = isStale && distri === "pending";
  return section(
    "prompt",
    null,
    box("distri-headline", isUnknown ? "A prompt had begun" : title),
    !isUnknown && muted(cause),
  );
}

export const emptyView = () =>
  section(
    "empty",
    "No runs yet",
    box("", "Put Distri Auto Parallel between your loader and your sampler, and run."),
    muted("Or open Templates, where this pack is listed under Extensions."),
  );

export const promptWarningsView = (warnings) =>
  section("warnings", "Warnings of the last prompt", warnings.map(warningView));

export const lastErrorView = ({ message, time }) =>
  section("last-error", "Last error", errorView(message), muted(moment(time)));

export const alertView = (...children) =>
  element("div", { class: "distri-notice distri-error", role: "alert" }, ...children);

/** `answeredAt` is the time of the last answer, if there has been one. */
export const silenceView = (cause, answeredAt) =>
  section(
    "silence",
    null,
    alertView(
      box("distri-strong", `ComfyUI does not answer (${cause}).`),
      answeredAt && `All below is out of date: it is from ${moment(answeredAt)}. `,
      "Trying again.",
    ),
  );
