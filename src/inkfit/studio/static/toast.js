// The toast at the bottom of the page: a notice about the last action, and errors.
import { createButton, createElement, getElement } from "./dom.js";
import { localize, translate } from "./i18n.js";

const NOTICE_MILLISECONDS = 6000;

let noticeNodes = [];
let errors = new Map(); // by English text, so each is listed once
let areErrorsStale = false; // whether the user has acted since the errors occurred
let timer;

const formatError = (error, language) => String(localize(error, language));

function render() {
  const list = createElement("ul", {}, ...[...errors.values()].map((error) => createElement("li", {}, formatError(error))));
  const errorNodes = errors.size ? [list, createButton(translate("studio.ui.close"), clearToast, "quiet")] : [];
  getElement("toast").replaceChildren(
    ...[noticeNodes, errorNodes].filter((parts) => parts.length).map((parts) => createElement("div", {}, ...parts)),
  );
  getElement("toast").className = errors.size ? "error" : "";
  getElement("toast").hidden = !noticeNodes.length && !errors.size;
}

export function showNotice(message, onUndo) {
  noticeNodes = message
    ? [createElement("span", {}, message), ...(onUndo ? [createButton(translate("studio.ui.undo"), onUndo, "quiet")] : [])]
    : [];
  clearTimeout(timer);
  if (message) timer = setTimeout(showNotice, NOTICE_MILLISECONDS);
  render();
}

// The errors of one action are listed together, and remain until a later action succeeds.
export function showError(message) {
  errors = new Map([...(areErrorsStale ? [] : errors), [formatError(message, "en"), message]]);
  areErrorsStale = false;
  render();
}

export function clearStaleErrors() {
  if (!areErrorsStale || !errors.size) return;
  errors.clear();
  render();
}

export function clearToast() {
  errors.clear();
  showNotice(null);
}

for (const type of ["pointerdown", "keydown", "change", "drop", "paste"])
  addEventListener(type, () => (areErrorsStale = true), true);
