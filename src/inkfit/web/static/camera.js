// A camera preview that covers an element, such as a pad's canvas, while the camera is on.
import { createElement } from "./dom.js";
import { createMessage, translate } from "./i18n.js";

const MAX_FRAME_SIDE = 480;
const ERROR_CODES = { NotAllowedError: "web.camera_denied", NotFoundError: "web.camera_missing" };

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export class Camera {
  isOn = false;
  #streamPromise = null; // the promise of the current stream, if any
  #video = createElement("video", { muted: true, playsInline: true, hidden: true });

  // `onError` receives a message. `facingMode` is a preference: a laptop's only camera satisfies any value.
  constructor(background, toggle, { onChange, onError, onOpen, facingMode }) {
    Object.assign(this, { background, toggle, onChange, onError, onOpen, facingMode });
    background.after(this.#video);
    toggle.onclick = () => (this.#streamPromise ? this.close() : this.open());
    addEventListener("hashchange", () => this.close());
    document.addEventListener("visibilitychange", () => document.hidden && this.close());
  }

  async open() {
    if (this.#streamPromise) return;
    if (!navigator.mediaDevices) return this.onError(createMessage(isSecureContext ? "web.camera_missing" : "web.camera_insecure"));
    const streamPromise = (this.#streamPromise = navigator.mediaDevices.getUserMedia({ video: { facingMode: this.facingMode } }));
    this.#render(false);
    try {
      const stream = await streamPromise;
      if (streamPromise !== this.#streamPromise) return;
      const [track] = stream.getVideoTracks();
      track.onended = () => this.#reportFailure("web.camera_failed");
      this.#video.classList.toggle("mirrored", track.getSettings().facingMode !== "environment");
      this.#video.srcObject = stream;
      await this.#video.play();
      if (streamPromise !== this.#streamPromise) return;
      this.#render(true);
      this.onOpen?.();
    } catch (error) {
      if (streamPromise === this.#streamPromise) this.#reportFailure(ERROR_CODES[error.name] ?? "web.camera_failed");
    }
  }

  close() {
    if (!this.#streamPromise) return;
    // The permission prompt may still be open, so the stream is stopped once it resolves.
    this.#streamPromise.then(
      (stream) => stream.getTracks().forEach((track) => track.stop()),
      () => {},
    );
    this.#streamPromise = this.#video.srcObject = null;
    this.#render(false);
  }

  // Returns a canvas with the preview's central square. Only the preview is mirrored.
  drawFrame() {
    const { videoWidth: width, videoHeight: height } = this.#video;
    const side = Math.min(width, height);
    const outputSide = Math.min(side, MAX_FRAME_SIDE);
    const canvas = createElement("canvas", { width: outputSide, height: outputSide });
    canvas
      .getContext("2d", { willReadFrequently: true })
      .drawImage(this.#video, (width - side) / 2, (height - side) / 2, side, side, 0, 0, outputSide, outputSide);
    return canvas;
  }

  // Returns the frame as a JPEG data URL.
  captureFrame() {
    return this.drawFrame().toDataURL("image/jpeg", 0.92);
  }

  #reportFailure(code) {
    this.close();
    this.onError(createMessage(code));
  }

  #render(isOn) {
    this.isOn = this.background.inert = isOn;
    this.#video.hidden = !isOn;
    this.toggle.dataset.i18n = this.#streamPromise ? "web.stop_camera" : "web.use_camera";
    this.toggle.textContent = translate(this.toggle.dataset.i18n);
    this.onChange();
  }
}
