// The live loss and accuracy curves of a training.
import { createElement, createSvgElement, formatPercent } from "./dom.js";
import { translate } from "./i18n.js";

const [WIDTH, HEIGHT] = [130, 70];
const [LEFT, TOP, BOTTOM] = [34, 8, 16]; // margins for the axis labels

// Rounds up to one significant digit.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return Math.ceil(value / unit) * unit;
}

function createCurve(metric, { history, fraction }) {
  const [evalKey, last, isLoss] = [`eval_${metric}`, history.at(-1), metric === "loss"];
  const maxValue = isLoss ? roundUp(Math.max(...history.flatMap((record) => [record.loss, record[evalKey]]), 0.01)) : 1;
  const scaleX = (record) => (WIDTH * fraction * record.step) / last.step;
  const scaleY = (value) => HEIGHT * (1 - value / maxValue);
  const formatPoints = (key) => history.map((record) => `${scaleX(record)},${scaleY(record[key])}`).join(" ");
  const createGridLine = (value) => [
    createSvgElement("line", { x2: WIDTH, y1: scaleY(value), y2: scaleY(value) }),
    createSvgElement("text", { x: -4, y: scaleY(value) + 3 }, isLoss ? Number(value.toPrecision(2)) : formatPercent(value)),
  ];
  const chart = createSvgElement(
    "svg",
    { viewBox: `${-LEFT} ${-TOP} ${LEFT + WIDTH} ${TOP + HEIGHT + BOTTOM}`, "aria-hidden": true },
    ...[0, maxValue / 2, maxValue].flatMap(createGridLine),
    createSvgElement("text", { x: Math.max(scaleX(last), 45), y: HEIGHT + 13 }, translate("studio.ui.step", { step: last.step })),
    createSvgElement("polyline", { class: "train", points: formatPoints(metric) }),
    createSvgElement("polyline", { points: formatPoints(evalKey) }),
  );
  // An accuracy is reported only with its count and interval, in the training note.
  const name = translate(`studio.ui.metric.${metric}`);
  const caption = isLoss ? `${name} ${last[evalKey].toFixed(2)}` : name;
  return createElement("figure", {}, chart, createElement("figcaption", { className: "note" }, caption));
}

export const createCurves = (status) => [
  createCurve("loss", status),
  createCurve("accuracy", status),
  createElement("p", { className: "note" }, translate("studio.ui.legend")),
];
