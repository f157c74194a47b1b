// The status in the user's words. Nothing here touches the page.

import { counted, duration } from "./format.js";

const STOCK = "stock ComfyUI";
// Timings vary by this much, so a smaller gain or loss is called neither.
const NOISE = 0.05;

const isCpu = (device) => device.endsWith("cpu");
const areCards = (devices) => !devices.some(isCpu) && new Set(devices).size === devices.length;

export const usesWorkers = (run) => run.plan !== STOCK && run.devices.length > 0;

/** What a gain is counted against. */
export const baseline = (devices) => (devices.some(isCpu) ? "one process" : "one card");

/** Only the latest run has a `split`. In the others the idle ranks are taken to be the last. */
function workingDevices({ split, devices, working_cards }) {
  if (!split?.length) return devices.slice(0, working_cards || devices.length);
  const working = split.filter(({ idle }) => !idle);
  return working.length ? working.map(({ device }) => device) : devices;
}

/** Who did the work, as "2 cards", "2 CPU workers" or "2 workers on one card". */
export function whoWorked(run) {
  if (!run.devices.length) return "No plan";
  if (run.plan === STOCK) return "ComfyUI alone";
  const devices = workingDevices(run);
  if (devices.length === 1) return isCpu(devices[0]) ? "One CPU worker" : "One card";
  if (devices.some(isCpu)) return `${devices.length} CPU workers`;
  if (areCards(devices)) return `${devices.length} cards`;
  const cards = new Set(devices).size;
  return `${devices.length} workers on ${cards === 1 ? "one card" : `${cards} cards`}`;
}

function whatTheyDo({ degrees, devices, unsplit_fraction }, working) {
  if (working.length === 1) return "does all the work";
  const parts = degrees.patch * degrees.ulysses * degrees.ring;
  if (unsplit_fraction === 1 && parts === working.length) return "each compute the whole picture";
  const replicaSize = degrees.tp * parts;
  const replicas = working.length / replicaSize;
  if (degrees.batch > 1 && replicas > 1) {
    // The idle ones may lack a picture or a prompt, and the status does not say which.
    if (degrees.cfg > 1 && working.length < devices.length) return "share the work";
    const groups = replicas / degrees.cfg;
    if (groups === working.length) return "each make their own pictures";
    return `work in ${groups} groups, each on its own pictures`;
  }
  if (degrees.tp > 1) {
    return `share each picture and ${areCards(working) ? "pool their memory" : "the model"}`;
  }
  return replicaSize === 1 ? "share each picture, one prompt each" : "share each picture";
}

/** How the work was shared, as "2 cards share each picture". */
export function sharing(run) {
  if (run.plan === STOCK) {
    return `ComfyUI runs this alone, on ${run.devices.some(isCpu) ? "the CPU" : "one card"}`;
  }
  if (!run.devices.length && run.running) return "Choosing a plan";
  if (!run.devices.length || (run.working_cards === 0 && run.step <= 1)) {
    return "The run did not get under way";
  }
  const working = workingDevices(run);
  const idle = run.devices.length - working.length;
  const rest = idle ? `, and ${idle === 1 ? "one is" : `${idle} are`} idle` : "";
  return `${whoWorked(run)} ${whatTheyDo(run, working)}${rest}`;
}

/** `against` is left out of a gain, unless `inFull`. */
export function speed(gain, against, inFull = false) {
  if (Math.abs(gain - 1) < NOISE) return `about as fast as ${against}`;
  if (gain > 1) return `${gain.toFixed(1)} times as fast${inFull ? ` as ${against}` : ""}`;
  return `slower than ${against}, at ${gain.toPrecision(1)} times its speed`;
}

/** The panel's first sentence. `basis` is "measured" or "predicted" if it holds a figure. */
export function headline(run, comparison) {
  const text = sharing(run);
  const hasWorked = usesWorkers(run) && run.working_cards !== 0;
  if (!hasWorked || run.outcome === "failed") return { text, basis: null };
  const against = baseline(run.devices);
  const result = comparison && comparison.run_id === run.id ? comparison.result : null;
  if (result?.stock_is === "too large") {
    return { text: `${text}: this does not fit ${against}`, basis: "measured" };
  }
  const isAlone = workingDevices(run).length === 1;
  const measured = result?.gain ?? run.measured_speedup;
  if (measured) {
    const clause = speed(measured, isAlone ? STOCK : against, isAlone);
    return { text: `${text}: ${clause}`, basis: "measured" };
  }
  // The planner's prediction holds only if several workers have really shared every call.
  if (isAlone || run.unsplit_fraction > 0 || !run.predicted_speedup) return { text, basis: null };
  return { text: `${text}: ${speed(run.predicted_speedup, against)}`, basis: "predicted" };
}

/** `isStale` means that the server may have gone on since, or be gone. */
export function outcome({ outcome, step, total_steps, seconds }, isStale = false) {
  const place = `step ${step}${total_steps ? ` of ${total_steps}` : ""}`;
  const when = step ? `at ${place}` : "before the first step";
  if (outcome === "finished") return `Finished ${counted(step, "step")} in ${duration(seconds)}`;
  if (outcome === "cancelled") return `Cancelled ${when}`;
  if (outcome === "failed") return `Failed ${when}`;
  if (isStale) return `Last seen ${when}`;
  return step ? `At ${place}` : "Getting ready";
}

/** A label for Distri's own part of the run, and sentences on what was left out, and by whom. */
export function exactness(run) {
  const { approximations, skipped_elsewhere: skipped, running } = run;
  const sentences = [...approximations];
  const isExact = !approximations.length;
  const mayYetChange = isExact && !run.exact && running;
  if (isExact && !run.exact && !running) {
    sentences.push("The plan may approximate, but in this run it did not.");
  }
  const subject = run.devices.length > 1 ? "Distri's split" : "Distri's part";
  const verdict = isExact ? `exact${mayYetChange ? " so far" : ""}` : "approximate";
  const tookPart = !isExact || (usesWorkers(run) && run.step > 0 && run.working_cards !== 0);
  const steps = `${skipped} of ${counted(run.step, "step")}`;
  return {
    label: tookPart ? `${subject}: ${verdict}` : null,
    sentences: tookPart ? sentences : [],
    elsewhere: skipped
      ? `Another node, such as EasyCache, skipped ${steps}, so the result is approximate.`
      : null,
  };
}

/** A prompt with several samplers makes several runs, and the panel leads with only the last. */
export function earlierRuns(run, runs) {
  const isEarlier = ({ id, prompt_id }) => prompt_id && prompt_id === run.prompt_id && id < run.id;
  const earlier = runs.filter(isEarlier);
  if (!earlier.length) return null;
  const isApproximate = (other) => other.approximations.length || other.skipped_elsewhere;
  const warnsOfMore = (other) => other.warnings.some((text) => !run.warnings.includes(text));
  const remarks = [
    earlier.some(isApproximate) && "an approximate result",
    earlier.some(warnsOfMore) && "other warnings",
  ].filter(Boolean);
  const which = earlier.length === 1 ? "an earlier run" : "earlier runs";
  const rest = remarks.length ? `, with ${remarks.join(" and ")}` : "";
  return `The same prompt has ${which}${rest}. See Recent runs.`;
}

/** `error` is the relative error of the two results' latents. */
export function difference(error) {
  if (error === 0) return "The two results are identical.";
  if (error < 1e-4) return "The two results are the same but for rounding: less than 0.01% apart.";
  const amount = `${Number((100 * error).toPrecision(2))}%`;
  if (error < 0.02) return `The two results are very close: ${amount} apart.`;
  return `The two results are ${amount} apart, which may show in the picture.`;
}
