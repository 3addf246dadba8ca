// A canvas to draw on with mouse, pen, finger or arrow keys.
import { createElement } from "./dom.js";

const CANVAS_SIDE = 320;
const PEN_WIDTH = 14;
const KEY_STEP = 16;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// Synchronous, unlike canvas.toBlob, which waits for idle time that a stroke never leaves.
export function decodeDataUrl(dataUrl) {
  const text = atob(dataUrl.split(",")[1]);
  return new Blob([Uint8Array.from(text, (character) => character.charCodeAt(0))]);
}

export class Pad {
  isEmpty = true;
  #position;
  #isDown = false;
  #cursor = createElement("span", { className: "pen-cursor", hidden: true });

  // Creates the canvas inside the element whose `data-pad` is `canvasId`.
  constructor(canvasId, onChange) {
    const canvas = createElement("canvas", { id: canvasId, width: CANVAS_SIDE, height: CANVAS_SIDE, tabIndex: 0 });
    canvas.dataset.i18nLabel = "web.pad_label";
    document.querySelector(`[data-pad="${canvasId}"]`).prepend(canvas);
    this.canvas = canvas;
    this.onChange = onChange;
    this.context = canvas.getContext("2d", { willReadFrequently: true });
    Object.assign(this.context, { lineWidth: PEN_WIDTH, lineCap: "round", strokeStyle: "#111", fillStyle: "#fff" });
    this.context.fillRect(0, 0, canvas.width, canvas.height);
    this.#position = [canvas.width / 2, canvas.height / 2];
    canvas.after(this.#cursor);
    canvas.onpointerdown = (event) => {
      if (event.button !== 0 || !event.isPrimary) return;
      getSelection().removeAllRanges(); // pressing on a selection would drag it, and end the stroke
      canvas.setPointerCapture(event.pointerId);
      this.#cursor.hidden = true;
      this.#lowerPen(this.#getPointerPosition(event));
    };
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.#movePen(this.#getPointerPosition(event));
    };
    canvas.onpointerup = canvas.onpointercancel = () => (this.#isDown = false);
    canvas.parentNode.ondragstart = (event) => event.preventDefault();
    canvas.onkeydown = (event) => this.#handleKey(event);
    canvas.onblur = () => (this.#cursor.hidden = true);
  }

  get isDown() {
    return this.#isDown;
  }

  clear() {
    this.context.fillRect(0, 0, this.canvas.width, this.canvas.height);
    this.isEmpty = true;
    this.#isDown = false;
    this.onChange();
  }

  // Clears the pad. Returns a function that restores the drawing, unless a new one was started.
  stashDrawing() {
    const drawing = this.context.getImageData(0, 0, this.canvas.width, this.canvas.height);
    this.clear();
    return () => {
      if (!this.isEmpty) return;
      this.context.putImageData(drawing, 0, 0);
      this.isEmpty = false;
      this.onChange();
    };
  }

  toBlob() {
    return decodeDataUrl(this.canvas.toDataURL());
  }

  #getPointerPosition(event) {
    const bounds = this.canvas.getBoundingClientRect();
    const scale = this.canvas.width / bounds.width;
    return [(event.clientX - bounds.left) * scale, (event.clientY - bounds.top) * scale];
  }

  #lowerPen(point) {
    this.#isDown = true;
    this.#position = point;
    this.#movePen([point[0] + 0.1, point[1]]);
  }

  #movePen(point) {
    const from = this.#position;
    this.#position = point;
    if (!this.#isDown) return;
    this.context.beginPath();
    this.context.moveTo(...from);
    this.context.lineTo(...point);
    this.context.stroke();
    this.isEmpty = false;
    this.onChange();
  }

  #handleKey(event) {
    const side = this.canvas.width;
    if (event.key in ARROWS) {
      const stepCoordinate = (coordinate, axis) => Math.min(Math.max(coordinate + KEY_STEP * ARROWS[event.key][axis], 0), side);
      this.#movePen(this.#position.map(stepCoordinate));
    } else if (event.key === " ") {
      if (this.#isDown) this.#isDown = false;
      else this.#lowerPen(this.#position);
    } else if (event.key === "Delete" || event.key === "Backspace") this.clear();
    else return;
    event.preventDefault();
    this.#cursor.hidden = false;
    [this.#cursor.style.left, this.#cursor.style.top] = this.#position.map((coordinate) => `${(100 * coordinate) / side}%`);
  }
}
