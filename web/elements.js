// Builds the DOM. Strings only ever become text nodes: file names and errors come from strangers.

// A child's key is its place among the arguments, counting those left out, unless it has its own.
const keys = new WeakMap();

function nodesOf(children, place) {
  if (Array.isArray(children)) {
    return children.flatMap((child, index) => nodesOf(child, `${place}.${index}`));
  }
  if (!children) return [];
  const node = typeof children === "string" ? document.createTextNode(children) : children;
  if (!keys.has(node)) keys.set(node, `${place} ${node.nodeName}`);
  return [node];
}

/** Children that are null, undefined, false, 0 or "" are left out, and so are such attributes. */
export function element(tag, { style, key, ...attributes }, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value) made.setAttribute(name, value === true ? "" : value);
  }
  Object.assign(made.style, style);
  if (key) keys.set(made, key);
  made.append(...nodesOf(children, ""));
  return made;
}

/** Change only what differs, so that the focus, a selection and an open fold all stay. */
export function redraw(shown, wanted) {
  if (wanted.nodeType === Node.TEXT_NODE) {
    if (shown.data !== wanted.data) shown.data = wanted.data;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const children = [...wanted.childNodes];
  const wantedKeys = new Set(children.map((child) => keys.get(child)));
  for (const old of [...shown.childNodes]) if (!wantedKeys.has(keys.get(old))) old.remove();
  for (const [index, child] of children.entries()) {
    const old = shown.childNodes[index];
    if (old && keys.get(old) === keys.get(child)) redraw(old, child);
    else shown.insertBefore(child, old ?? null);
  }
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

export const box = (classes, ...children) => element("div", { class: classes }, ...children);

export const muted = (...children) => box("distri-muted", ...children);

export const tag = (text, title) => element("span", { class: "distri-tag", title }, text);

export const section = (name, title, ...children) =>
  element("section", { class: `distri-${name}` }, title && element("h3", {}, title), ...children);

export const fold = (title, ...children) =>
  element("details", {}, element("summary", {}, title), box("distri-stack", ...children));

/** A label on the left and its value on the right. */
export const row = (label, value, title) =>
  element("div", { class: "distri-row", title }, muted(label), box("", value));

/** The panel listens for clicks in one place, and `action` names what this one does. */
export const button = (action, label, attributes) =>
  element("button", { type: "button", "data-action": action, ...attributes }, label);

/** A track that is filled between two fractions. */
export function bar(from, to, title) {
  const style = { left: `${100 * from}%`, width: `${100 * (to - from)}%` };
  return element("div", { class: "distri-bar", title }, element("div", { style }));
}

export function progressBar(fraction, label) {
  const made = bar(0, fraction);
  made.setAttribute("role", "progressbar");
  made.setAttribute("aria-label", label);
  made.setAttribute("aria-valuenow", Math.round(100 * fraction));
  return made;
}
