// Repeats a task while somebody can see its element.

const PAUSE_MS = 1000;

/** One task runs at a time, so a slow server gets no pile of requests. */
export function repeatWhileVisible(target, task) {
  let onScreen = false;
  let looping = false;
  const visible = () => onScreen && target.isConnected && !document.hidden;

  async function loop() {
    if (looping) return;
    looping = true;
    while (visible()) {
      await task().catch(reportError); // One failure must not leave the panel frozen.
      await new Promise((resume) => setTimeout(resume, PAUSE_MS));
    }
    looping = false;
  }

  // ComfyUI does not always tell a tab that it is hidden, as when another pack's replaces it.
  new IntersectionObserver((changes) => {
    onScreen = changes.at(-1).isIntersecting;
    loop();
  }).observe(target);
  document.addEventListener("visibilitychange", loop);
}
