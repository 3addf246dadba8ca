// Decoding an image file into upright, opaque pixels, as inkfit/imaging/decode.py does.
import { createElement } from "./dom.js";
import { extractWebpOrientation } from "./exif.js";

const LIGHT_INK_THRESHOLD = 170;
// The canvas transform (a, b, c, d) that makes each EXIF orientation upright.
const ORIENTATION_MATRICES = {
  2: [-1, 0, 0, 1],
  3: [-1, 0, 0, -1],
  4: [1, 0, 0, -1],
  5: [0, 1, 1, 0],
  6: [0, 1, -1, 0],
  7: [0, -1, -1, 0],
  8: [0, -1, 1, 0],
};

const createContext = (width, height) => createElement("canvas", { width, height }).getContext("2d", { willReadFrequently: true });

export function drawPixels(pixels) {
  const context = createContext(pixels.width, pixels.height);
  context.putImageData(pixels, 0, 0);
  return context.canvas;
}

function drawResized(image, width, height) {
  const context = createContext(width, height);
  context.drawImage(image, 0, 0, width, height);
  return context;
}

// Browsers interpolate only between neighbouring pixels, so halving repeatedly preserves thin strokes.
export function resizeImage(image, width, height) {
  while (image.width > 2 * width || image.height > 2 * height) {
    const halveSide = (side, minSide) => Math.max(Math.ceil(side / 2), minSide);
    image = drawResized(image, halveSide(image.width, width), halveSide(image.height, height)).canvas;
  }
  return drawResized(image, width, height).getImageData(0, 0, width, height);
}

export function downscaleImage(image, maxSide) {
  const scale = Math.min(maxSide / Math.max(image.width, image.height), 1);
  return resizeImage(image, ...[image.width, image.height].map((side) => Math.max(Math.round(side * scale), 1)));
}

function applyOrientation(pixels, orientation) {
  const matrix = ORIENTATION_MATRICES[orientation];
  if (!matrix) return pixels;
  const [width, height] = matrix[0] ? [pixels.width, pixels.height] : [pixels.height, pixels.width];
  const context = createContext(width, height);
  context.setTransform(...matrix, width / 2, height / 2);
  context.drawImage(drawPixels(pixels), -pixels.width / 2, -pixels.height / 2);
  return context.getImageData(0, 0, width, height);
}

function isAllLight(rgba) {
  let maxAlpha = 0;
  for (let offset = 3; offset < rgba.length; offset += 4) maxAlpha = Math.max(maxAlpha, rgba[offset]);
  for (let offset = 0; offset < rgba.length; offset += 4) {
    const grey = 0.299 * rgba[offset] + 0.587 * rgba[offset + 1] + 0.114 * rgba[offset + 2];
    if (rgba[offset + 3] > maxAlpha / 2 && grey <= LIGHT_INK_THRESHOLD) return false;
  }
  return maxAlpha > 0;
}

// Composites onto white, or onto black if the ink is light and would vanish on white.
function flattenAlpha(pixels) {
  const rgba = pixels.data;
  const background = isAllLight(rgba) ? 0 : 255;
  for (let offset = 0; offset < rgba.length; offset += 4) {
    const alpha = rgba[offset + 3] / 255;
    for (let channel = offset; channel < offset + 3; channel++) rgba[channel] = background + alpha * (rgba[channel] - background);
    rgba[offset + 3] = 255;
  }
  return pixels;
}

export async function decodeImage(file, maxSide) {
  const [source, orientation] = await extractWebpOrientation(file);
  // This applies the EXIF orientation of other formats. Colour profiles are ignored, as in training.
  const image = await createImageBitmap(source, { colorSpaceConversion: "none" });
  try {
    return applyOrientation(flattenAlpha(downscaleImage(image, maxSide)), orientation);
  } finally {
    image.close();
  }
}
