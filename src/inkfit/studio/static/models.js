// The Teach page's list of models, from which the active one is selected.
import { createElement, formatPercent, getElement, replaceItems } from "./dom.js";
import { translate } from "./i18n.js";
import { applyChange, onState, state } from "./store.js";

const MAX_LISTED_CLASSES = 14;

export function formatScore({ accuracy, score }) {
  const code = score.on === "train" ? "studio.ui.training_score" : "studio.ui.score";
  const [lower, upper] = score.interval.map(formatPercent);
  return translate(code, { accuracy: formatPercent(accuracy), count: score.count, lower, upper });
}

function createModelItem(model) {
  const { path, name, time, size, classes } = model;
  const isActive = path === state.model.path;
  const dateText = new Date(1000 * time).toLocaleString(document.documentElement.lang, { dateStyle: "medium", timeStyle: "short" });
  const names = classes.slice(0, MAX_LISTED_CLASSES).join(", ") + (classes.length > MAX_LISTED_CLASSES ? ", …" : "");
  const label = createElement(
    "label",
    { title: path },
    createElement("input", {
      type: "radio",
      name: "model",
      checked: isActive,
      onchange: () => applyChange("activate-model", { path }),
    }),
    createElement("span", {}, name),
    createElement("span", { className: "note" }, size ? `${dateText} · ${(size / 1e6).toFixed(1)} MB` : ""),
  );
  return createElement(
    "li",
    { className: isActive ? "chosen" : "" },
    label,
    createElement("p", { className: "note" }, translate("studio.ui.model_classes", { count: classes.length, names })),
    createElement("p", { className: "note" }, model.score ? formatScore(model) : ""),
  );
}

onState(() => replaceItems(getElement("models"), state.models.map(createModelItem)));
