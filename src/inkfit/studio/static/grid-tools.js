// The Read page's buttons that edit rows and columns, and its Undo.
import { currentCell, isEditPending, runEdit } from "./cell-editor.js";
import { getElement } from "./dom.js";
import { translate } from "./i18n.js";
import { showNotice } from "./toast.js";
import { canUndo, files, getCellAddress } from "./uploads.js";

const buttons = getElement("grid-tools").querySelectorAll("button");

const describeEdit = ({ action, name }) => translate(`studio.ui.edit.${action}`, { name });

// Sends an edit, announces it with an Undo button, and returns whether it succeeded.
export async function applyEdit(route, query, body) {
  const edit = await runEdit(route, query, body);
  if (!edit) return false;
  const change = describeEdit(edit);
  showNotice(route === "read/remove" ? translate("studio.ui.erased_at_exit", { change }) : change, undoEdit);
  return true;
}

async function undoEdit() {
  const edit = await runEdit("read/undo");
  if (edit) showNotice(translate("studio.ui.undone", { change: describeEdit(edit) }));
}

function isApplicable(action, { block, row, column, is_omitted }) {
  if (action === "omit" || action === "include") return true;
  if (block.isLine || is_omitted) return false;
  if (action === "join_row") return row < block.rows.length - 1;
  return action !== "join_column" || column < block.rows[0].length - 1;
}

export function renderGridTools() {
  Object.assign(getElement("read-undo"), { hidden: !canUndo && !files.length, disabled: !canUndo });
  if (!currentCell) return;
  const action = currentCell.is_omitted ? "include" : "omit";
  const textContent = translate(`studio.ui.tool.${action}_${currentCell.block.isLine ? "line" : "table"}`);
  Object.assign(getElement("toggle-omitted"), { value: action, textContent });
  for (const button of buttons) button.disabled = isEditPending() || !isApplicable(button.value, currentCell);
}

for (const button of buttons)
  button.onclick = () => applyEdit("read/edit", { ...getCellAddress(currentCell), action: button.value });
getElement("read-undo").onclick = undoEdit;
// On the window, because there is no cell editor after Remove all. Typed text is saved, and so undone, first.
addEventListener("keydown", (event) => {
  const isShortcut = (event.ctrlKey || event.metaKey) && !event.shiftKey && !event.altKey && /^[zㅋ]$/i.test(event.key);
  if (!isShortcut || event.isComposing || getElement("read-page").hidden) return;
  if (event.target.matches?.("#settings-form :is(input, textarea)")) return; // the browser undoes its text
  event.preventDefault();
  undoEdit();
});
