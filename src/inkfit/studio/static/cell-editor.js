// The Read page's cell editor: navigating between cells and correcting their text.
import { getElement } from "./dom.js";
import { translate } from "./i18n.js";
import { deleteDraft, loadDraft, saveDraft } from "./pending.js";
import { renderSheet } from "./sheet.js";
import {
  correctCell,
  files,
  findCell,
  getAllPages,
  getCellAddress,
  getCellText,
  isEmptyAndUnsure,
  isRead,
  needsCheck,
  sendEdit,
} from "./uploads.js";

const ARROW_STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const input = getElement("cell-text");
const visitedCells = []; // previously visited cells, for Back
let isEdited = false;
let previousCorrection; // the cell's correction when typing began
let isComposing = false;
let isTabReleased = false; // after Escape, Tab moves the focus, so the editor is not a keyboard trap
let composingTabTarget = null; // the cell to select if a Tab that ends a composition moves the focus
let pendingEditCount = 0;
let cellListener;

export let currentCell = null;
export let currentPage = null;
// The file that the user last opened or checked; an automatic step to the next file leaves it.
export let activeFile = null;

export const onCellChange = (listener) => (cellListener = listener);

export const isSingleFile = () => getElement("only-this").checked && files.length > 1 && Boolean(activeFile);

const getAllCells = () => (isSingleFile() ? activeFile.pages : getAllPages()).flatMap((page) => page.cells);
const isListed = (page) => files.includes(page?.file);
const isInGrid = (cell) => isListed(cell.page) && cell.page.cells[cell.index] === cell;
export const isEditPending = () => pendingEditCount > 0;

function endEditing() {
  if (isEdited) deleteDraft();
  isEdited = false;
}

function saveCorrection() {
  const previous = isEdited ? previousCorrection : currentCell.correction;
  endEditing();
  correctCell(currentCell, input.value.normalize().trim(), previous);
}

function selectCell(next, page = next.page, file = page.file) {
  if (isEdited) saveCorrection();
  if (currentCell && currentCell !== next) visitedCells.push(currentCell);
  [currentCell, currentPage, activeFile] = [next, page, file];
  isTabReleased = false;
  cellListener();
  input.focus();
  input.select();
}

export const openPage = (page) => selectCell(page.cells.find(needsCheck) ?? page.cells[0] ?? null, page);

// Sends an edit and selects the cell that it concerns. Returns the server's description of it, if any.
export async function runEdit(route, query, body) {
  if (isEdited) saveCorrection();
  pendingEditCount += 1;
  cellListener();
  const edit = await sendEdit(route, query, body);
  pendingEditCount -= 1;
  const next = (edit?.address && findCell(edit.address)) ?? currentCell;
  if (next) selectCell(next);
  else cellListener();
  return edit;
}

function selectNextUnsure() {
  const cells = getAllCells();
  const nextIndex = cells.indexOf(currentCell) + 1;
  const next = [...cells.slice(nextIndex), ...cells.slice(0, nextIndex)].find(needsCheck) ?? currentCell;
  selectCell(next, next.page, currentPage.file);
}

function selectPrevious() {
  const lastIndex = visitedCells.findLastIndex(isInGrid);
  if (lastIndex < 0) return;
  selectCell(visitedCells[lastIndex]);
  visitedCells.length = lastIndex;
}

// Beyond a table's edge, the neighbour is the adjacent line or table.
function findNeighbor([down, right]) {
  const { page, block, row, column } = currentCell;
  const edge = right ? currentCell : block.rows.flat().at(down > 0 ? -1 : 0);
  return block.rows[row + down]?.[column + right] ?? page.cells[edge.index + down + right] ?? currentCell;
}

// There is none beyond the page's first and last cells, where Tab moves the focus as usual.
function findTabTarget({ key, code, shiftKey, altKey, ctrlKey, metaKey }) {
  if ((key !== "Tab" && code !== "Tab") || isTabReleased || altKey || ctrlKey || metaKey) return null;
  return currentPage.cells[currentCell.index + (shiftKey ? -1 : 1)];
}

function getKeyAction(event) {
  const { key, shiftKey, altKey, ctrlKey, metaKey } = event;
  const tabTarget = findTabTarget(event);
  if (tabTarget) return () => selectCell(tabTarget);
  if (key === "Enter" && shiftKey) return selectPrevious;
  if (key === "Escape") return discardDraft;
  if (!ARROW_STEPS[key] || shiftKey || altKey || ctrlKey || metaKey) return null;
  if (key === "ArrowLeft" && input.selectionStart > 0) return null;
  if (key === "ArrowRight" && input.selectionEnd < input.value.length) return null;
  return () => selectCell(findNeighbor(ARROW_STEPS[key]));
}

function discardDraft() {
  endEditing();
  selectCell(currentCell);
  isTabReleased = true;
}

input.oninput = () => {
  isTabReleased = false;
  if (!isEdited) previousCorrection = currentCell.correction;
  isEdited = true;
  saveDraft({ address: getCellAddress(currentCell), text: input.value, previous: previousCorrection });
  if (activeFile !== currentPage.file) {
    activeFile = currentPage.file;
    cellListener();
  }
};
// The editor's buttons handle typed text themselves, and switching windows does not confirm it.
getElement("checker").addEventListener("focusout", ({ relatedTarget }) => {
  if (isEdited && document.hasFocus() && !getElement("checker").contains(relatedTarget)) saveCorrection();
});
// Safari does not focus a clicked button, so `relatedTarget` would be null.
getElement("checker").onmousedown = (event) => {
  if (event.target === input) return;
  event.preventDefault();
  // Moving the focus ends the composition, or its last syllable would go to the next cell.
  if (isComposing) event.target.closest("button")?.focus();
};
input.addEventListener("compositionstart", () => (isComposing = true));
input.addEventListener("compositionend", () => (isComposing = false));
input.onkeyup = () => (composingTabTarget = null);
input.onblur = () => {
  if (composingTabTarget) setTimeout(selectCell, 0, composingTabTarget);
  [composingTabTarget, isTabReleased] = [null, false];
};
input.onkeydown = (event) => {
  // While a Korean syllable is being composed, the keys belong to the input method.
  const isInputMethodKey = event.isComposing || event.keyCode === 229;
  composingTabTarget = isInputMethodKey ? findTabTarget(event) : null;
  if (isInputMethodKey) return;
  // Key repeat would confirm cells that the user has not seen.
  if (event.key === "Enter" && event.repeat) return event.preventDefault();
  const action = getKeyAction(event);
  if (!action) return;
  event.preventDefault();
  action();
};
// A form is submitted only after the input method has finished, so the last syllable is kept.
getElement("cell-form").onsubmit = (event) => {
  event.preventDefault();
  if (isEditPending()) return;
  saveCorrection();
  selectNextUnsure();
};
getElement("cell-back").onclick = selectPrevious;
getElement("cell-skip").onclick = () => {
  endEditing();
  selectNextUnsure();
};
getElement("cell-reset").onclick = () => {
  endEditing();
  correctCell(currentCell, null);
  selectCell(currentCell);
};

function restoreDraft() {
  const draft = loadDraft();
  const draftCell = draft && findCell(draft.address);
  if (!draftCell) return false;
  selectCell(draftCell);
  [isEdited, previousCorrection, input.value] = [true, draft.previous, draft.text];
  input.setSelectionRange(draft.text.length, draft.text.length);
  return true;
}

// Opens the first page with unchecked cells: of `newFile` or, if no page is open, of any file.
export function restoreSelection(newFile) {
  if (!isListed(currentPage)) {
    endEditing();
    [currentCell, currentPage] = [null, null];
  }
  // An edit may have removed the current cell, or an undo may have filled an empty page.
  if (currentPage && !currentPage.cells.includes(currentCell)) {
    if (isEdited) saveCorrection(); // the server rejects it, and the page says so
    currentCell = currentPage.cells[currentCell?.index] ?? currentPage.cells.at(-1) ?? null;
  }
  if (!files.includes(activeFile)) activeFile = currentPage?.file ?? null;
  if (!currentPage && restoreDraft()) return;
  const pages = (currentPage ? (newFile?.pages ?? []) : getAllPages()).filter(isRead);
  if (pages.length && !isEdited) openPage(pages.find((page) => page.cells.some(needsCheck)) ?? pages[0]);
}

export function renderEditor() {
  getElement("sheet").hidden = getElement("page-warnings").hidden = !currentPage;
  if (!currentPage) return;
  getElement("checker").hidden = !currentCell;
  getElement("nothing-found").hidden = Boolean(currentCell);
  renderSheet(currentPage, currentCell, (clicked) => selectCell(clicked));
  if (!currentCell) return;
  const uncheckedCount = getAllCells().filter(needsCheck).length;
  getElement("cells-left").textContent = uncheckedCount
    ? translate("studio.ui.unchecked_count", { count: uncheckedCount })
    : translate("studio.ui.all_checked");
  getElement("cells-left").className = uncheckedCount ? "warning" : "";
  getElement("cell-place").textContent = currentCell.block.isLine
    ? translate("studio.ui.line_of_text")
    : translate("studio.ui.cell_position", { row: currentCell.row + 1, column: currentCell.column + 1 });
  getElement("cell-skip").disabled = !uncheckedCount;
  getElement("cell-back").disabled = !visitedCells.some(isInGrid);
  getElement("cell-reset").hidden = currentCell.correction === null;
  getElement("cell-reset").textContent = translate("studio.ui.reset_cell", { text: currentCell.text });
  getElement("checker").classList.toggle("needs-check", needsCheck(currentCell));
  getElement("empty-cell-hint").hidden = !isEmptyAndUnsure(currentCell);
  input.readOnly = isEditPending(); // the edit may replace the cell
  if (!isEdited && input.value !== getCellText(currentCell)) input.value = getCellText(currentCell);
}
