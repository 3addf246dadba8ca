// Running the model on onnxruntime-web.
import { MAX_TOP_CLASSES } from "./prediction.js";
import { hasMultipleSymbols, isLoneDot } from "./symbols.js";

// Converts interleaved RGBA to the planar RGB that the model takes.
function convertToPlanes({ data, width, height }) {
  const area = width * height;
  const planes = new Float32Array(3 * area);
  for (let channel = 0; channel < 3; channel++) {
    for (let index = 0; index < area; index++) planes[channel * area + index] = data[4 * index + channel];
  }
  return planes;
}

// Three channels are RGB. With any other count, only the first channel is an image.
function convertToImageData({ data, dims: [, channels, height, width] }) {
  const area = width * height;
  const pixels = new ImageData(width, height);
  pixels.data.fill(255);
  for (let channel = 0; channel < 3; channel++) {
    const plane = channels === 3 ? channel * area : 0;
    for (let index = 0; index < area; index++) pixels.data[4 * index + channel] = data[plane + index];
  }
  return pixels;
}

// Returns a function that classifies an ImageData. Only a model that frames ink has a `finder`.
export async function createClassifier({ classes, unsureBelow }, { script, wasm, model, finder }) {
  // Importing the verified bytes runs only what the checksum covered, whatever media type the host sent.
  const ort = await import(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
  ort.env.wasm.wasmBinary = await wasm.arrayBuffer();
  ort.env.wasm.numThreads = 1; // more threads need headers that few hosts send
  ort.env.wasm.proxy = true; // inference runs in a worker, so the page stays responsive
  const createSession = async (blob) => ort.InferenceSession.create(await blob.arrayBuffer(), { logSeverityLevel: 3 });
  const createTensor = (pixels) => new ort.Tensor("float32", convertToPlanes(pixels), [1, 3, pixels.height, pixels.width]);
  const modelSession = await createSession(model);
  const finderSession = finder && (await createSession(finder));

  async function classify(pixels) {
    const { label, blank, unsure, probabilities, prepared } = await modelSession.run({ input: createTensor(pixels) });
    const isBlank = Boolean(blank.data[0]);
    const ranked = classes.map((name, index) => [name, probabilities.data[index]]).sort((a, b) => b[1] - a[1]);
    return {
      label: isBlank ? null : label.data[0],
      confidence: isBlank ? 0 : ranked[0][1],
      unsure: Boolean(unsure.data[0]),
      top_classes: isBlank ? [] : ranked.slice(0, MAX_TOP_CLASSES),
      seen: convertToImageData(prepared),
    };
  }

  async function findInk(pixels) {
    const [ink] = Object.values(await finderSession.run({ pixels: createTensor(pixels) }));
    return { data: new Uint8ClampedArray(ink.data.map((probability) => 255 * probability)), width: pixels.width };
  }

  return async (pixels, { isUnfinished = false } = {}) => {
    const prediction = await classify(pixels);
    if (!finder || isUnfinished) return prediction; // the checks are too slow to follow a moving pen
    if (isLoneDot(pixels, prediction.label ?? "")) return { label: null, is_dot: true, seen: prediction.seen };
    const isSeveral = prediction.label !== null && (await hasMultipleSymbols(pixels, prediction, unsureBelow, { classify, findInk }));
    return isSeveral ? { ...prediction, unsure: true, is_several: true } : prediction;
  };
}
