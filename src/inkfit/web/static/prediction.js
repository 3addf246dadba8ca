// Rendering a prediction: its label and confidence, the model's input, and the top classes.
import { createElement, formatPercent, getElement, replaceItems } from "./dom.js";
import { translate } from "./i18n.js";

export const MAX_TOP_CLASSES = 10;
export const VOTING_FRAMES = 5;

// Wraps `task` so that calls never overlap. Calls during a run trigger exactly one more run.
export function coalesceCalls(task) {
  let isRunning = false;
  let isStale = false;
  return async () => {
    isStale = true;
    if (isRunning) return;
    isRunning = true;
    while (isStale) {
      isStale = false;
      await task();
    }
    isRunning = false;
  };
}

// Returns the latest prediction with the majority label, so one outlier frame causes no flicker.
export function selectMajority(predictions) {
  const countVotes = ({ label }) => predictions.filter((candidate) => candidate.label === label).length;
  return predictions.reduce((best, next) => (countVotes(next) >= countVotes(best) ? next : best));
}

function describeConfidence(prediction) {
  if (!prediction) return translate("web.no_prediction");
  if (prediction.lines) return translate(prediction.lines.length ? "web.page_result" : "web.blank");
  if (prediction.is_dot) return translate("web.dot_only");
  if (prediction.label === null) return translate("web.blank");
  if (prediction.is_several) return translate(prediction.image ? "web.multiple_symbols_in_file" : "web.multiple_symbols");
  return translate(prediction.unsure ? "web.low_confidence" : "web.confidence", {
    confidence: formatPercent(prediction.confidence),
  });
}

function createBar(container, name, probability) {
  const fill = createElement("i");
  fill.style.width = formatPercent(probability);
  container.className = "bar";
  container.append(
    createElement("span", {}, name),
    createElement("span", { className: "track" }, fill),
    createElement("span", {}, formatPercent(probability)),
  );
  return container;
}

// `prediction` may be null. `createContainer` creates the element around a class's bar.
export function renderPrediction(prediction, classes, createContainer) {
  const text = prediction?.lines?.join("\n") ?? prediction?.label ?? "";
  getElement("answer").textContent = text;
  getElement("answer").classList.toggle("long", text.length > 8);
  getElement("answer").classList.toggle("unsure", Boolean(prediction?.unsure));
  getElement("sureness").textContent = describeConfidence(prediction);
  for (const [container, image, source] of [
    ["seen-figure", "seen", prediction?.seen],
    ["try-image", "try-image", prediction?.image],
  ]) {
    getElement(container).hidden = !source;
    if (source) getElement(image).src = source;
  }
  // With few classes the order is fixed, so the bars do not move while the user draws.
  const probabilities = new Map(prediction?.top_classes);
  const isRanked = classes.length > MAX_TOP_CLASSES && prediction?.label != null;
  const names = isRanked ? [...probabilities.keys()] : classes.slice(0, MAX_TOP_CLASSES);
  const maxNameLength = Math.max(...names.map((name) => name.length));
  // A Hangul syllable is up to 1em wide. A name that exceeds the column wraps.
  getElement("bars").style.setProperty("--names", `${Math.min(maxNameLength * 1.05, 9)}em`);
  replaceItems(
    getElement("bars"),
    prediction?.lines ? [] : names.map((name) => createBar(createContainer(name), name, probabilities.get(name) ?? 0)),
  );
}
