// The Teach page's training card.
import { createCurves } from "./curves.js";
import { createElement, getElement, saveBlob } from "./dom.js";
import { localize, translate } from "./i18n.js";
import { formatScore } from "./models.js";
import { applyChange, enqueue, onState, refreshState, requestOrReport, sendRequest, state } from "./store.js";

const POLL_TIMEOUT_SECONDS = 0.25; // the server responds sooner if training ends

let status = { state: "idle", fraction: 0, history: [], warnings: [] };
let isWaiting = false; // for the examples that were added before Train was pressed
let previousModelPath;

const hasDataChanged = () => status.revision !== state.revision;

function describeStatus(model, isLatest) {
  if (isWaiting) return translate("studio.ui.waiting_to_train");
  if (status.state === "done") return isLatest ? translate("studio.ui.trained", { score: formatScore(model) }) : "";
  if (status.state === "failed") return hasDataChanged() ? "" : localize(status.error);
  return status.state === "idle" ? "" : translate(`studio.ui.status.${status.state}`);
}

function createChangeItem({ on, count, before, after }) {
  // One decimal place, because forgetting is often below one percent.
  const [from, to] = [before, after].map((fraction) => `${(100 * fraction).toFixed(1)}%`);
  return createElement(
    "li",
    {},
    translate(`studio.ui.accuracy_change.${on}`, { count: count.toLocaleString(), before: from, after: to }),
  );
}

function renderResults() {
  const model = state.models.find(({ path }) => path === state.model.path);
  // The output of a finished training is hidden while another model is active.
  const isLatest = status.state !== "done" || status.model === model?.path;
  const describedModel = status.state === "idle" || status.state === "done" ? model : null;
  const messages = [...(isLatest ? status.warnings : []), ...(describedModel?.notes ?? [])];
  // A note is logged as a warning too, so duplicates are removed.
  const texts = messages.map((message) => localize(message, "en"));
  const warnings = messages.filter((_, index) => texts.indexOf(texts[index]) === index).map((message) => localize(message));
  getElement("training-note").textContent = describeStatus(model, isLatest);
  getElement("unsuited").hidden = !(isLatest && status.incompatible);
  const hasPhotos = status.incompatible?.code === "training.pretrained_expects_ink";
  getElement("unsuited").textContent = translate(
    hasPhotos ? "studio.ui.incompatible_with_photos" : "studio.ui.incompatible_model",
  );
  getElement("outdated").hidden = !(isLatest && ["running", "done"].includes(status.state) && hasDataChanged());
  getElement("changes").replaceChildren(...(describedModel?.changes ?? []).map(createChangeItem));
  getElement("warnings").replaceChildren(...warnings.map((text) => createElement("li", {}, text)));
  getElement("curves").hidden = !(isLatest && status.history.length);
  if (status.history.length) getElement("curves").replaceChildren(...createCurves(status));
}

function render() {
  const isRunning = status.state === "running";
  const base = state.from_scratch ? null : state.base;
  const counts = state.classes.map(({ count }) => count).filter(Boolean);
  const total = counts.reduce((sum, count) => sum + count, 0);
  const examples = translate("studio.ui.example_count", { count: total });
  const canTrain = counts.length >= (base ? 1 : 2);
  if (!canTrain)
    getElement("plan").textContent = base
      ? translate("studio.ui.needs_one_example", { model: base })
      : translate("studio.ui.needs_two_classes");
  else if (base) getElement("plan").textContent = translate("studio.ui.plan_fine_tune", { examples, model: base });
  else
    getElement("plan").textContent = translate(state.from_scratch ? "studio.ui.plan_from_scratch" : "studio.ui.plan_retrain", {
      examples,
    });
  getElement("build-on-name").textContent = translate("studio.ui.fine_tune", { model: state.model.name });
  getElement(state.from_scratch ? "afresh" : "build-on").checked = true;
  // Building on a model keeps its network, so there is then no choice.
  getElement("photo-model").hidden = !state.has_photos || Boolean(base);
  if (previousModelPath !== state.model.path)
    getElement(state.model.recipe === "quick" ? "small-model" : "accurate-model").checked = true;
  previousModelPath = state.model.path;
  getElement("start").hidden = isRunning;
  getElement("train").disabled = isRunning || isWaiting || !canTrain;
  getElement("cancel").hidden = getElement("training-progress").hidden = !isRunning;
  getElement("try-it").hidden = getElement("download").hidden = isRunning || state.model.is_digits;
  if (status.fraction) getElement("training-progress").value = status.fraction;
  else getElement("training-progress").removeAttribute("value");
  renderResults();
}

async function handleStatus(latest) {
  if (latest?.state === "running") pollTraining(POLL_TIMEOUT_SECONDS);
  else await refreshState();
  status = latest ?? { ...status, state: "idle" };
  isWaiting = false;
  render();
}

export const pollTraining = async (timeout) => handleStatus(await requestOrReport("GET", "training", { timeout }));

// A failure is ignored: Train starts the worker too, and reports its own errors.
export const warmUpWorker = () => sendRequest("POST", "warm-up").catch(() => {});

function getTrainingOptions() {
  const isSmall = !getElement("photo-model").hidden && getElement("small-model").checked;
  return { recipe: isSmall ? "quick" : "auto", sheet_mode: getElement("sheet-mode").value };
}

getElement("train").onclick = async () => {
  isWaiting = true;
  render();
  handleStatus(await enqueue(() => requestOrReport("POST", "train", getTrainingOptions())));
};
getElement("build-on").onchange = getElement("afresh").onchange = () =>
  applyChange("from-scratch", { enabled: getElement("afresh").checked });
// Not a link: browsers record a download's URL, which would contain the token, with the file.
getElement("download").onclick = async () => {
  const model = await requestOrReport("GET", "/model.onnx");
  if (model) saveBlob(model, "model.onnx");
};
getElement("cancel").onclick = () => requestOrReport("POST", "cancel");

onState(render);
