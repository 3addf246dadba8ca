// The Try page: live predictions, and one click to keep a mistake as an example.
import { Camera, sleep } from "./camera.js";
import { addClassMenuHandlers } from "./class-menu.js";
import { createClassOptions, createElement, getElement } from "./dom.js";
import { translate } from "./i18n.js";
import { decodeDataUrl, Pad } from "./pad.js";
import { coalesceCalls, MAX_TOP_CLASSES, renderPrediction, selectMajority, VOTING_FRAMES } from "./prediction.js";
import { applyChange, onState, requestOrReport, state } from "./store.js";
import { clearStaleErrors, showError, showNotice } from "./toast.js";

const FRAME_MILLISECONDS = 150;

let file = null;
let many = null; // whether the file is a page of symbols; null leaves it to the model
let recentPredictions = []; // the predictions for the latest camera frames
let prediction = null;
let previousModelJson;

const pad = new Pad("try-pad", () => {
  file = null;
  updatePrediction();
});

function resetPrediction() {
  [prediction, recentPredictions] = [null, []];
  pad.clear();
  render();
}

const camera = new Camera(pad.canvas, getElement("try-webcam"), { onChange: resetPrediction, onError: showError, onOpen: clearStaleErrors });

function getImage() {
  if (camera.isOn) return decodeDataUrl(camera.captureFrame());
  return file ?? (pad.isEmpty ? null : pad.toBlob());
}

async function predictFrame() {
  const [result] = await Promise.all([requestOrReport("POST", "predict", {}, getImage()), sleep(FRAME_MILLISECONDS)]);
  if (!result) return camera.close();
  if (!camera.isOn) return;
  recentPredictions = [...recentPredictions, result].slice(-VOTING_FRAMES);
  prediction = selectMajority(recentPredictions);
  if (!getElement("bars").matches(":active")) render(); // a bar that is replaced while pressed loses the click
  updatePrediction();
}

const updatePrediction = coalesceCalls(async () => {
  if (camera.isOn) return predictFrame();
  const body = getImage();
  const isFile = body instanceof File;
  getElement("try-busy").hidden = !isFile;
  const result = body && (await requestOrReport("POST", isFile ? "predict-file" : "predict", isFile ? { many } : {}, body));
  prediction = isFile && body !== file ? null : result; // the input may have changed meanwhile
  getElement("try-busy").hidden = true;
  render();
});

function saveExample(name) {
  applyChange("add-example", { name }, getImage());
}

function render() {
  const { classes } = state.model;
  const hasLabel = prediction?.label != null;
  const createSaveButton = (name) =>
    createElement("button", {
      type: "button",
      title: translate("studio.ui.save_as_example", { name }),
      disabled: !hasLabel,
      onclick: () => saveExample(name),
    });
  renderPrediction(prediction, classes, createSaveButton);
  getElement("try-title").textContent = translate(camera.isOn ? "web.camera_prompt" : "web.draw_here");
  getElement("try-clear").hidden = camera.isOn;
  getElement("verdict").ariaLive = camera.isOn ? "off" : "polite";
  getElement("read-as").hidden = !prediction?.image;
  getElement(prediction?.lines ? "as-page" : "as-one").checked = true;
  getElement("fix-hint").hidden = Boolean(prediction?.lines);
  getElement("other-class").hidden = !(classes.length > MAX_TOP_CLASSES && hasLabel);
}

export function predictFiles([first, ...others]) {
  camera.close();
  pad.clear();
  [file, many, prediction] = [first, null, null];
  if (others.length) showNotice(translate("studio.ui.first_only", { name: first.name }));
  render();
  updatePrediction();
}

getElement("read-as").onchange = () => {
  many = getElement("as-page").checked;
  updatePrediction();
};
getElement("try-clear").onclick = () => pad.clear();
getElement("try-image").onclick = () => pad.clear();
getElement("other-class").after(addClassMenuHandlers(getElement("other-class"), saveExample));

onState(() => {
  const { model } = state;
  getElement("model-note").textContent = model.is_digits
    ? translate("studio.ui.digit_model")
    : translate("studio.ui.custom_model", { count: model.classes.length, name: model.name });
  getElement("other-class").replaceChildren(...createClassOptions(model.classes, translate("studio.ui.other_class")));
  if (previousModelJson !== JSON.stringify(model)) updatePrediction();
  previousModelJson = JSON.stringify(model);
  render();
});
