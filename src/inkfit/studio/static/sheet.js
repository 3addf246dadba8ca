// The views of a page: its grid, its image, the current cell enlarged, and its warnings.
import { createButton, createElement, createSvgElement, getElement } from "./dom.js";
import { localize, translate } from "./i18n.js";
import { getImageUrl } from "./store.js";
import { getCellText, getPageAddress, isEmptyAndUnsure, needsCheck } from "./uploads.js";

let renderedPage;
let nodes = new Map(); // for each cell: its button in the grid, and its box on the image

// Expands a box on each side by a fraction of its height.
function expandBox([left, top, right, bottom], fraction) {
  const margin = fraction * (bottom - top) + 1;
  return { x: left - margin, y: top - margin, width: right - left + 2 * margin, height: bottom - top + 2 * margin };
}

// The margin keeps the outline from hiding a decimal point.
const createOutline = (cell) => createSvgElement("rect", expandBox(cell.box, 0.08));

function buildGrid(page, onSelect) {
  nodes = new Map();
  for (const cell of page.cells) {
    const onclick = () => onSelect(cell);
    // The editor's keys reach every cell, so the focus need not stop at hundreds.
    const gridButton = Object.assign(createButton("", onclick), { tabIndex: -1 });
    nodes.set(cell, { gridButton, box: Object.assign(createOutline(cell), { onclick }) });
  }
  const createRow = (cells) =>
    createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, nodes.get(cell).gridButton)));
  const createTable = ({ rows, isLine }) => createElement("table", { className: isLine ? "line" : "" }, ...rows.map(createRow));
  getElement("grid").replaceChildren(...page.blocks.map(createTable));
  getElement("cell-boxes").replaceChildren(...[...nodes.values()].map(({ box }) => box));
}

function showImage(page) {
  const [width, height] = page.content.size;
  const createImage = () => createSvgElement("image", { href: getImageUrl("read/image", getPageAddress(page)), width, height });
  getElement("photo").setAttribute("viewBox", `0 0 ${width} ${height}`);
  getElement("photo-image").replaceChildren(createImage());
  getElement("enlarged").replaceChildren(createImage(), createSvgElement("rect", {}));
}

// Each distinct message is listed once, and its number labels its boxes on the image.
function renderWarnings({ warnings, size }) {
  const groups = [...Map.groupBy(warnings, (warning) => localize(warning))];
  const fontSize = Math.max(...size) / 25;
  const createMarker = ({ box }, number) => {
    const bounds = expandBox(box, 0);
    const position = { x: Math.max(bounds.x, 0), y: Math.max(bounds.y - fontSize / 5, fontSize), "font-size": fontSize };
    return [createSvgElement("rect", bounds), createSvgElement("text", position, number)];
  };
  getElement("page-warnings").replaceChildren(...groups.map(([text]) => createElement("li", {}, text)));
  getElement("warning-boxes").replaceChildren(
    ...groups.flatMap(([, group], index) => group.flatMap((warning) => createMarker(warning, index + 1))),
  );
}

function enlargeCell(cell) {
  // Handwriting often crosses the cell's borders.
  const { x, y, width, height } = expandBox(cell.context_box ?? cell.box, 0.3);
  getElement("enlarged").setAttribute("viewBox", `${x} ${y} ${width} ${height}`);
  getElement("enlarged").lastChild.replaceWith(createOutline(cell));
}

// An empty, unsure cell, such as a crossed-out one, shows its writing in place of a text.
function renderCellContent(cell, gridButton) {
  if (isEmptyAndUnsure(cell)) {
    gridButton.ariaLabel = translate("studio.ui.cell_image");
    if (gridButton.firstElementChild) return;
    const { x, y, width, height } = expandBox(cell.context_box ?? cell.box, 0);
    // The inner element clips to the cell; the outer one scales it to the button.
    const size = { width, height };
    const crop = createSvgElement("svg", { viewBox: `${x} ${y} ${width} ${height}`, ...size }, createSvgElement("use", { href: "#photo-image" }));
    const attributes = { viewBox: `0 0 ${width} ${height}`, "aria-hidden": true };
    gridButton.replaceChildren(createSvgElement("svg", attributes, crop));
  } else if (gridButton.firstElementChild || gridButton.textContent !== getCellText(cell)) {
    Object.assign(gridButton, { textContent: getCellText(cell), ariaLabel: null });
  }
}

// Scrolls only the grid: scrollIntoView would also scroll the window away from the input.
function scrollToCell(gridButton) {
  const [inner, outer] = [gridButton, getElement("grid")].map((node) => node.getBoundingClientRect());
  const getOverflow = (start, end) => Math.min(inner[start] - outer[start] - 40, Math.max(inner[end] - outer[end] + 40, 0));
  getElement("grid").scrollBy(getOverflow("left", "right"), getOverflow("top", "bottom"));
}

export function renderSheet(page, current, onSelect) {
  if (page !== renderedPage) showImage(page);
  // A button that is replaced while pressed loses the click, so an unchanged grid is kept.
  const isUnchanged = page.cells.length === nodes.size && page.cells.every((cell) => nodes.has(cell));
  if (!isUnchanged) buildGrid(page, onSelect);
  renderedPage = page;
  renderWarnings(page.content);
  const hasMoved = current && !nodes.get(current).gridButton.classList.contains("current");
  for (const [cell, { gridButton, box }] of nodes) {
    renderCellContent(cell, gridButton);
    for (const { classList } of [gridButton, box]) {
      classList.toggle("unsure", needsCheck(cell));
      classList.toggle("checked", cell.correction !== null);
      classList.toggle("omitted", cell.is_omitted);
      classList.toggle("current", cell === current);
    }
  }
  if (!hasMoved) return;
  enlargeCell(current);
  scrollToCell(nodes.get(current).gridButton);
}
