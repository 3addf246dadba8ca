// Detecting a drawing that is not one symbol. This follows inkfit/imaging/segmentation.py and
// components.py, for a few symbols and without their rules for punctuation and lines.
// A plane is { data, width } with one byte per pixel.
import { downscaleImage, drawPixels, resizeImage } from "./decode.js";

const FINDER_STRIDE = 16;
const [MIN_SIDE, INITIAL_SIDE, MAX_SIDE] = [64, 128, 640]; // the longer side of the finder's input
const TARGET_SYMBOL_SIZE = 40;
const [MAX_SYMBOL_PARTS, MAX_SEPARATE_PARTS] = [12, 4];
const DOT_CLASS_PATTERN = /^[.,·•ㆍ]$|dot|point|period|stop|점|마침표/i;

const getMax = (values) => values.reduce((first, second) => Math.max(first, second), -Infinity);
const getMin = (values) => values.reduce((first, second) => Math.min(first, second), Infinity);
const getHorizontalGap = (first, second) => Math.max(first.left - second.right, second.left - first.right);
const getVerticalGap = (first, second) => Math.max(first.top - second.bottom, second.top - first.bottom);

// A group is a set of pixel indices, with its bounding box.
function createGroup(indices, planeWidth) {
  const [xs, ys] = [indices.map((index) => index % planeWidth), indices.map((index) => Math.floor(index / planeWidth))];
  const [left, top, right, bottom] = [getMin(xs), getMin(ys), getMax(xs) + 1, getMax(ys) + 1];
  const [width, height] = [right - left, bottom - top];
  return { indices, planeWidth, left, top, right, bottom, width, height, extent: Math.max(width, height) };
}

const mergeGroups = (groups) => createGroup(groups.flatMap(({ indices }) => indices), groups[0].planeWidth);

// The 8-connected components of the pixels above `threshold`.
function labelComponents({ data, width }, threshold) {
  const isPending = data.map((value) => value > threshold);
  const groups = [];
  for (let start = 0; (start = isPending.indexOf(1, start)) >= 0; ) {
    const indices = [start];
    isPending[start] = 0;
    for (const index of indices) {
      for (const dx of [-1, 0, 1]) {
        if ((index % width) + dx < 0 || (index % width) + dx === width) continue;
        for (const neighbor of [index + dx - width, index + dx, index + dx + width]) {
          if (!isPending[neighbor]) continue;
          isPending[neighbor] = 0;
          indices.push(neighbor);
        }
      }
    }
    groups.push(createGroup(indices, width));
  }
  return groups;
}

// The median extent, with each extent as its own weight, so that specks have little effect.
function estimateSymbolSize(groups) {
  const extents = groups.map(({ extent }) => extent).sort((first, second) => first - second);
  let remainder = extents.reduce((total, extent) => total + extent) / 2;
  return extents.find((extent) => (remainder -= extent) <= 0);
}

// Rescales the image until its symbols suit the finder. Returns the ink's plane and its components.
async function findComponents(pixels, findInk) {
  const canvas = drawPixels(pixels);
  const imageSide = Math.max(pixels.width, pixels.height);
  const maxSide = Math.max(Math.min(2.5 * imageSide, MAX_SIDE), MIN_SIDE);
  for (let side = Math.min(INITIAL_SIDE, maxSide), pass = 1; ; pass++) {
    const roundSide = (length) => FINDER_STRIDE * Math.max(Math.round((length * side) / imageSide / FINDER_STRIDE), 1);
    const ink = await findInk(resizeImage(canvas, roundSide(pixels.width), roundSide(pixels.height)));
    const groups = labelComponents(ink, 100).filter(({ indices }) => indices.filter((index) => ink.data[index] > 200).length >= 2);
    const ratio = groups.length ? TARGET_SYMBOL_SIZE / estimateSymbolSize(groups) : 3;
    const nextSide = Math.min(Math.max(side * Math.min(ratio, 4), MIN_SIDE), maxSide);
    if (pass === 3 || (nextSide > 0.6 * side && nextSide < 1.3 * side)) return { ink, groups };
    side = nextSide;
  }
}

// The group's ink alone, dark on a white square with a margin.
function renderGroup(ink, group) {
  const side = Math.round(1.4 * group.extent) + 2;
  const [left, top] = [((side - group.width) >> 1) - group.left, ((side - group.height) >> 1) - group.top];
  const pixels = new ImageData(side, side);
  pixels.data.fill(255);
  for (const index of group.indices) {
    const offset = 4 * ((top + Math.floor(index / ink.width)) * side + left + (index % ink.width));
    pixels.data.fill(255 - ink.data[index], offset, offset + 3);
  }
  return pixels;
}

// Merges what is clearly one symbol: vertically stacked parts, and fragments of a stroke.
function mergeStacked(groups, size = estimateSymbolSize(groups)) {
  for (const [index, first] of groups.entries()) {
    const second = groups.slice(index + 1).find((second) => {
      const gap = Math.hypot(Math.max(getHorizontalGap(first, second), 0), Math.max(getVerticalGap(first, second), 0));
      const [minExtent, maxExtent] = [Math.min(first.extent, second.extent), Math.max(first.extent, second.extent)];
      const overlap = Math.min(first.right, second.right) - Math.max(first.left, second.left);
      const isNear = gap < 0.25 * size || (gap < 0.55 * size && Math.min(first.height, second.height) < 0.45 * size);
      const isStacked = overlap > 0.5 * Math.min(first.width, second.width) && isNear;
      const isFragment = minExtent < 0.35 * Math.max(size, maxExtent) && gap < 0.12 * size;
      const height = Math.max(first.bottom, second.bottom) - Math.min(first.top, second.top);
      return (isStacked || isFragment) && height < Math.max(1.65 * size, 1.2 * maxExtent);
    });
    if (second) return mergeStacked([mergeGroups([first, second]), ...groups.filter((group) => group !== first && group !== second)], size);
  }
  return groups;
}

// Partitions the groups, left to right, into spans of up to three at minimum cost (dynamic programming).
async function mergeByConfidence(groups, getConfidence) {
  const size = estimateSymbolSize(groups);
  groups.sort((first, second) => first.left + first.right - second.left - second.right);
  const best = [{ cost: 0, symbols: [] }]; // by prefix length
  for (let end = 1; end <= groups.length; end++) {
    for (let start = end - 1; start >= Math.max(end - 3, 0); start--) {
      const parts = groups.slice(start, end);
      const symbol = mergeGroups(parts);
      let cost = best[start].cost;
      if (parts.length > 1) {
        const gap = getMax(parts.slice(1).map((part, index) => Math.max(part.left - parts[index].right, getVerticalGap(part, parts[index]))));
        const aspect = symbol.width / Math.max(size, symbol.height);
        if (gap >= 0.4 * size || aspect >= 1.7) continue;
        cost += 0.3 + (4 * gap) / size - Math.max(0.9 - aspect, 0);
      }
      symbol.isDash = symbol.width > 2 * symbol.height && symbol.height < 0.3 * size;
      symbol.confidence = symbol.isDash ? 1 : await getConfidence(symbol);
      cost -= Math.log(Math.max(symbol.confidence, 1e-6));
      if (cost < (best[end]?.cost ?? Infinity)) best[end] = { cost, symbols: [...best[start].symbols, symbol] };
    }
  }
  return best.at(-1).symbols;
}

// A fast test of the framed ink that makes the finder unnecessary if true.
function isSingleComponent({ data, width }) {
  const plane = { data: data.filter((_, offset) => offset % 4 === 0), width };
  const [group, ...others] = labelComponents(plane, 0.6 * getMax(plane.data));
  if (!group || others.length) return !group;
  return group.width <= 1.15 * group.height && group.indices.length <= 0.55 * group.width * group.height;
}

// `prediction` is that of the whole image, `pixels`. Below `threshold`, a confidence is unsure.
export async function hasMultipleSymbols(pixels, { label, confidence, seen }, threshold, { classify, findInk }) {
  if (isSingleComponent(seen)) return false;
  const { ink, groups: components } = await findComponents(pixels, findInk);
  if (components.length < 2) return false;
  const [, secondExtent] = components.map(({ extent }) => extent).sort((first, second) => second - first);
  const groups = components.filter(({ extent }) => extent >= 0.25 * secondExtent);
  // ㅔ is one letter although ㅓ and ㅣ are letters too, but no digit consists of other digits.
  const mayBeCompound = confidence >= threshold && !/^[a-z\d]$/i.test(label);
  if (groups.length > MAX_SYMBOL_PARTS * (mayBeCompound ? MAX_SEPARATE_PARTS : 1)) return true;
  const symbols = await mergeByConfidence(mergeStacked(groups), async (group) => (await classify(renderGroup(ink, group))).confidence);
  const minHeight = 0.4 * getMax(symbols.map(({ height }) => height));
  const parts = symbols.filter(({ isDash, height }) => !isDash && height > minHeight);
  if (parts.length > MAX_SYMBOL_PARTS) return true;
  const isMinusSign = (sign, { left, top, bottom }) =>
    sign.isDash && sign.right <= left && Math.abs(sign.top + sign.bottom - top - bottom) < 0.5 * (bottom - top);
  if (!parts.length || (parts.length === 1 && !isMinusSign(symbols[0], parts[0]))) return false;
  const { width, height, extent } = mergeGroups(groups);
  const isCompact = extent < 2.5 * Math.min(width, height) && parts.length <= MAX_SEPARATE_PARTS;
  if (isCompact && mayBeCompound) return false;
  const confidences = parts.map((part) => part.confidence);
  if (isCompact && parts.length > 1 && confidence >= threshold) return getMin(confidences) > confidence;
  return confidence < threshold || confidences.reduce((total, value) => total + value) / parts.length >= threshold;
}

// Whether the only ink is a small solid dot, which framing would enlarge to a confident 0. The studio has the same rule.
export function isLoneDot(pixels, label) {
  if (DOT_CLASS_PATTERN.test(label)) return false;
  const { data, width, height } = Math.max(pixels.width, pixels.height) > 320 ? downscaleImage(drawPixels(pixels), 320) : pixels;
  const grey = new Uint8Array(width * height).map((_, index) => 0.299 * data[4 * index] + 0.587 * data[4 * index + 1] + 0.114 * data[4 * index + 2]);
  const sample = grey.filter((_, index) => index % 61 === 0).sort();
  const contrast = grey.map((value) => Math.abs(value - sample[sample.length >> 1]));
  const [threshold, indices] = [Math.max(getMax(contrast) / 2, 30), []];
  contrast.forEach((value, index) => value > threshold && indices.push(index));
  const { extent } = createGroup(indices, width);
  return indices.length > 0 && extent < 0.08 * Math.max(width, height) && indices.length > 0.45 * extent ** 2;
}
