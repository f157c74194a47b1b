// Each worker's device, state and memory.

import { bar, box, element, muted, row, section } from "./elements.js";
import { gigabytes } from "./format.js";

const LIGHTS = { idle: "", unknown: "distri-unknown", dead: "distri-dead" };
const TRANSPORT = "The transport: how the workers send each other their data.";

/** The device, with a number where several of `devices` are the same. */
export function workerName({ rank, device }, devices) {
  const isShared = devices.indexOf(device) !== devices.lastIndexOf(device);
  const number = devices.slice(0, rank + 1).filter((other) => other === device).length;
  if (device === "cpu") return `CPU ${number}`;
  return isShared ? `${device} (${number})` : device;
}

function workerView(worker, devices, isStale) {
  const { rank, device, name, pid, memory } = worker;
  const state = isStale ? "unknown" : worker.state;
  const light = LIGHTS[state] ?? "distri-busy";
  const amount = memory && `${gigabytes(memory.used)} of ${gigabytes(memory.total)} GB`;
  return element(
    "div",
    { class: "distri-worker", title: `Rank ${rank}, process ${pid}` },
    box(
      "distri-row",
      box("distri-strong", workerName(worker, devices)),
      box(`distri-state ${light}`, state),
    ),
    row(device === "cpu" ? "Memory" : name, amount),
    memory?.total > 0 && bar(0, memory.used / memory.total, "Memory in use"),
  );
}

export function workersView({ workers, transport, joined }, isStale) {
  const devices = workers.map(({ device }) => device);
  return section(
    "workers",
    "Workers",
    workers.map((worker) => workerView(worker, devices, isStale)),
    !workers.length && muted("None are running. The next run starts them."),
    joined.map(({ device, name }) => row(`${device} ${isStale ? "had" : "has"} joined`, name)),
    transport && workers.length > 1 && row("Linked by", transport, TRANSPORT),
  );
}
