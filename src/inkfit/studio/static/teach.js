// The Teach page's ways to add examples: the pad, files and the camera.
import { Camera, sleep } from "./camera.js";
import { activeClass } from "./classes.js";
import { getElement } from "./dom.js";
import { createMessage, translate } from "./i18n.js";
import { Pad } from "./pad.js";
import {
  applyChange,
  describeChange,
  encodeJson,
  enqueue,
  onState,
  sendRequest,
  state,
  undoChange,
  updateState,
} from "./store.js";
import { clearStaleErrors, showError, showNotice } from "./toast.js";

const BURST_FRAMES = 10;
const FRAME_MILLISECONDS = 200;

let burst = null; // the frames so far, while one is being taken

const pad = new Pad("teach-pad", () => (getElement("add-drawing").disabled = pad.isEmpty || !activeClass));

const camera = new Camera(pad.canvas, getElement("teach-webcam"), { onChange: renderSource, onError: showError, onOpen: clearStaleErrors });

async function captureBurst() {
  const frames = (burst = []);
  while (camera.isOn && frames.length < BURST_FRAMES) {
    frames.push(camera.captureFrame().split(",")[1]);
    renderSource();
    await sleep(FRAME_MILLISECONDS);
  }
  burst = null;
  renderSource();
  return frames;
}

function takeBurst() {
  if (burst) return;
  const [name, capturePromise] = [activeClass, captureBurst()];
  enqueue(async () => {
    const frames = await capturePromise;
    if (frames.length === BURST_FRAMES) await updateState("POST", "add-burst", { name }, encodeJson(frames));
  });
}

function renderSource() {
  const promptCode = camera.isOn ? "studio.ui.camera_example_prompt" : "studio.ui.draw_example_prompt";
  getElement("teach-title").textContent = activeClass
    ? translate(promptCode, { name: activeClass })
    : translate("studio.ui.add_class_first");
  getElement("add-drawing").hidden = getElement("teach-clear").hidden = camera.isOn;
  getElement("take-burst").hidden = getElement("burst-hint").hidden = !camera.isOn;
  getElement("take-burst").disabled = getElement("add-images").disabled = !activeClass;
  getElement("take-burst").textContent = burst
    ? translate("studio.ui.taking_burst", { number: burst.length, count: BURST_FRAMES })
    : translate("studio.ui.take_burst", { count: BURST_FRAMES });
}

async function addDrawing() {
  if (pad.isEmpty || !activeClass) return;
  const savePromise = applyChange("add-example", { name: activeClass }, pad.toBlob());
  const restoreDrawing = pad.stashDrawing(); // now, so that the next drawing can begin during the save
  pad.canvas.focus({ preventScroll: true });
  if (!(await savePromise)) restoreDrawing();
}

// A file's class is the one it is dropped on, or else its directory's, or else the active class.
export function addExampleFiles(files, target) {
  const targetClass = target?.closest?.("#classes li")?.dataset.name;
  const query = { name: targetClass ?? activeClass, batch: crypto.randomUUID(), sheet_mode: getElement("sheet-mode").value };
  showNotice(null);
  enqueue(async () => {
    const [errors, sheetNotices] = [[], []];
    for (const [index, file] of files.entries()) {
      const path = (file.path ?? file.name).normalize();
      getElement("adding").hidden = false;
      getElement("adding-note").textContent = translate("studio.ui.adding", { number: index + 1, count: files.length });
      getElement("adding-progress").value = index / files.length;
      try {
        const { count } = await sendRequest("POST", "add-file", { ...query, path: targetClass ? file.name : path }, file);
        if (count > 1) sheetNotices.push(translate("studio.ui.sheet_segmented", { path, count }));
      } catch (error) {
        errors.push(createMessage("studio.ui.file_error", { name: path, reason: error }));
      }
    }
    await updateState("GET", "state");
    getElement("adding").hidden = true;
    if (sheetNotices.length) {
      const hint = translate("studio.ui.keep_whole_hint");
      showNotice([describeChange(state.last_change), ...sheetNotices.slice(0, 3), hint].join(" "), undoChange);
    }
    if (errors.length) errors.forEach((error) => showError(error));
    else clearStaleErrors();
  });
}

getElement("add-drawing").onclick = addDrawing;
getElement("take-burst").onclick = takeBurst;
pad.canvas.addEventListener("keydown", (event) => event.key === "Enter" && addDrawing());
getElement("teach-clear").onclick = () => pad.clear();

onState(() => {
  renderSource();
  pad.onChange();
});
