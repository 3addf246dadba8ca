// DOM helpers. Text is inserted only as text nodes, so a class name cannot become markup.

// Safari reads a blob's URL only after the user has confirmed the download.
const DOWNLOAD_TIMEOUT_MILLISECONDS = 60_000;

export const getElement = (id) => document.getElementById(id);

export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function createButton(text, onclick, className = "") {
  return createElement("button", { type: "button", className, onclick }, text);
}

export function createClassOptions(names, placeholder) {
  return [new Option(placeholder, ""), ...names.map((name) => new Option(name, name))];
}

export function saveBlob(blob, fileName) {
  const link = createElement("a", { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_TIMEOUT_MILLISECONDS);
}

// Replaces the children of `list`, preserving the position of the keyboard focus.
export function replaceItems(list, children) {
  const getControls = () => [...list.querySelectorAll("button, input, select")];
  const focusIndex = getControls().indexOf(document.activeElement);
  list.replaceChildren(...children);
  if (focusIndex >= 0) (getControls()[focusIndex] ?? getControls().at(-1))?.focus({ preventScroll: true });
}
