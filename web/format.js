// Numbers, as the panel writes them.

export const percent = (fraction) => `${Math.round(100 * fraction)}%`;

// In powers of two, as ComfyUI and nvidia-smi count: a 24 GB card reads as 24.
export const gigabytes = (bytes) => (bytes / 2 ** 30).toFixed(1);

export const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

export function duration(seconds) {
  const whole = Math.round(seconds);
  if (whole >= 120) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (seconds < 0.9995) return `${Math.round(1000 * seconds)} ms`;
  return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
}

export const perStep = (seconds) => `${duration(seconds)} a step`;

/** The time of day, with the date unless that is today's. */
export function moment(unixSeconds) {
  const date = new Date(1000 * unixSeconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}
