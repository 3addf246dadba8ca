// The exported page: classifies a drawing, the camera's frames or an image file, and renders the prediction.
import { Camera, sleep } from "./camera.js";
import { createClassifier } from "./classifier.js";
import { decodeImage, downscaleImage, drawPixels } from "./decode.js";
import { createElement, getElement } from "./dom.js";
import { onFiles } from "./files.js";
import { createMessage, initializeLanguage, localize, translate } from "./i18n.js";
import { Pad } from "./pad.js";
import { coalesceCalls, MAX_TOP_CLASSES, renderPrediction, selectMajority, VOTING_FRAMES } from "./prediction.js";
import { downloadFiles, storeSite } from "./storage.js";

const MIN_FRAME_MILLISECONDS = 33; // a camera gives about 30 frames a second
const MAX_VOTE_AGE_MILLISECONDS = 500; // so that a slow model does not lag by several frames

let settings = { classes: [] };
let classify = null;
let pad = null; // a page has either a pad or a camera
let camera = null;
let file = null;
let prediction = null;
let recentPredictions = []; // the predictions for the latest camera frames
let notice = createMessage("web.loading"); // a message that replaces the prediction, if any
let cameraError = null;
let requestCount = 0; // the calls of updatePrediction so far

function describeModel({ classes, readsPhotos }) {
  const names = classes.slice(0, MAX_TOP_CLASSES).join(", ") + (classes.length > MAX_TOP_CLASSES ? ", …" : "");
  return classes.length ? translate(readsPhotos ? "web.photo_model" : "web.symbol_model", { count: classes.length, names }) : "";
}

function render() {
  renderPrediction(prediction, settings.classes, () => createElement("div"));
  if (notice || (camera && !prediction)) getElement("sureness").textContent = notice ? localize(notice) : translate("web.no_photo");
  getElement("sureness").classList.toggle("problem", ["web.load_failed", "web.unreadable"].includes(notice?.code));
  getElement("description").textContent = describeModel(settings);
  getElement("try-title").textContent = translate(pad ? "web.draw_here" : camera?.isOn ? "web.camera_prompt" : "web.open_image");
  getElement("placeholder").textContent = cameraError ? localize(cameraError) : translate("web.camera_off");
  getElement("verdict").ariaLive = classify && !camera?.isOn ? "polite" : "off";
}

function renderProgress(loadedBytes, totalBytes) {
  if (getElement("download").hidden) return; // another file has failed
  const [loaded, total] = [loadedBytes, totalBytes].map((byteCount) => (byteCount / 1e6).toFixed(1));
  Object.assign(getElement("download"), { max: totalBytes, value: loadedBytes });
  notice = loadedBytes < totalBytes ? createMessage("web.downloading", { loaded, total }) : createMessage("web.loading");
  getElement("sureness").textContent = localize(notice);
}

async function predictFrame() {
  // The canvas resizes faster than the model's graph does.
  const pixels = downscaleImage(camera.drawFrame(), settings.inputSide);
  const [result] = await Promise.all([classify(pixels), sleep(MIN_FRAME_MILLISECONDS)]);
  const time = performance.now();
  recentPredictions = [...recentPredictions, { ...result, seen: null, time }]
    .filter((recent) => time - recent.time < MAX_VOTE_AGE_MILLISECONDS)
    .slice(-VOTING_FRAMES);
  updatePrediction();
  return selectMajority(recentPredictions);
}

async function predictInput() {
  if (camera?.isOn) return predictFrame();
  if (!file && (!pad || pad.isEmpty)) return null;
  const pixels = file ? await decodeImage(file, settings.maxSide) : downscaleImage(pad.canvas, settings.maxSide);
  const image = file && drawPixels(pixels).toDataURL();
  const result = await classify(pixels, { isUnfinished: pad?.isDown });
  return { ...result, seen: drawPixels(result.seen).toDataURL(), image };
}

const runPrediction = coalesceCalls(async () => {
  const requestIndex = requestCount;
  try {
    [prediction, notice] = [await predictInput(), null];
  } catch (error) {
    console.warn(error);
    [prediction, notice] = [null, createMessage("web.unreadable")];
  }
  render();
  getElement("reading").setAttribute("aria-busy", requestIndex !== requestCount && !camera?.isOn);
});

function updatePrediction() {
  if (!classify) return;
  requestCount++;
  getElement("reading").setAttribute("aria-busy", true);
  runPrediction();
}

function resetInput() {
  [file, recentPredictions] = [null, []];
  updatePrediction();
}

function initializePad() {
  pad = new Pad("try-pad", resetInput);
  for (const type of ["pointerup", "pointercancel", "keyup"]) pad.canvas.addEventListener(type, updatePrediction);
  getElement("try-clear").onclick = getElement("try-image").onclick = () => pad.clear();
}

function initializeCamera() {
  getElement("placeholder").hidden = getElement("try-webcam").hidden = false;
  getElement("try-clear").hidden = getElement("take-photo").hidden = true;
  const setError = (message) => {
    cameraError = message;
    render();
  };
  const onChange = () => {
    resetInput();
    setError(null);
  };
  camera = new Camera(getElement("placeholder"), getElement("try-webcam"), { onChange, onError: setError, facingMode: "environment" });
  camera.open();
}

async function loadModel() {
  try {
    // The settings name the current model. The query bypasses shared caches, which may ignore no-store.
    settings = await (await fetch(`settings.json?t=${Date.now()}`, { cache: "no-store" })).json();
    if (settings.readsPhotos) initializeCamera();
    else initializePad();
  } finally {
    initializeLanguage(render);
    getElement("language").hidden = getElement("reader").hidden = false;
  }
  const blobs = await downloadFiles(settings.files, renderProgress);
  classify = await createClassifier(settings, blobs);
  updatePrediction(); // for any input given while loading
  storeSite(settings, blobs).then((isStored) => (getElement("offline-note").hidden = !isStored), console.warn);
}

onFiles(([first]) => {
  camera?.close();
  pad?.clear();
  file = first;
  updatePrediction();
});

try {
  await loadModel();
} catch (error) {
  console.warn(error);
  camera?.close();
  notice = createMessage("web.load_failed");
  render();
  getElement("reading").setAttribute("aria-busy", false);
}
getElement("download").hidden = true;
