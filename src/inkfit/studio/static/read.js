// The Read page: its list of files, their progress, and the download.
import { activeFile, currentPage, isSingleFile, onCellChange, openPage, renderEditor, restoreSelection } from "./cell-editor.js";
import { createButton, createElement, getElement, replaceItems, saveBlob } from "./dom.js";
import { applyEdit, renderGridTools } from "./grid-tools.js";
import { localize, translate } from "./i18n.js";
import { listPending } from "./pending.js";
import { renderSettings } from "./read-settings.js";
import { onState, state } from "./store.js";
import {
  addFile,
  enqueueRequest,
  files,
  getAllPages,
  isRead,
  loadFiles,
  needsCheck,
  needsReading,
  onUploadsChange,
  pendingUploadCount,
  requestAfterPending,
  saveError,
} from "./uploads.js";

let loadPromise;
let isPressed = false;
let csvNotes = []; // what the last download omitted, if it was a CSV file
let awaitedFile = null; // a new file, which is opened as soon as a page of it is read

const formatPageTitle = ({ file, number }) =>
  file.pages.length > 1 ? translate("studio.ui.page_of_file", { name: file.name, page: number }) : file.name;
const getDownloadFiles = () => (isSingleFile() ? [activeFile] : files);

export function enterRead() {
  loadPromise ??= loadFiles();
  getElement("cell-text").focus();
}

// Loads changes made in other tabs, and sends corrections left by an earlier page load.
export function syncRead() {
  if (state && (loadPromise || listPending().length)) loadPromise = loadFiles();
}

export async function readFiles(newFiles) {
  enterRead();
  const [first] = newFiles.map(addFile);
  awaitedFile = await first;
}

// Without `file`, all are removed.
async function removeFiles(file) {
  if ((await applyEdit("read/remove", { file })) && !files.length) getElement("read-undo").focus();
}

function createPageButton(page) {
  const uncheckedCount = page.cells.filter(needsCheck).length;
  const node = createButton(translate("studio.ui.page_number", { page: page.number }), () => openPage(page));
  if (uncheckedCount)
    node.append(
      " ",
      createElement(
        "span",
        { className: "badge", title: translate("studio.ui.unchecked_count", { count: uncheckedCount }) },
        uncheckedCount,
      ),
    );
  if (page.content.warnings.length) {
    const title = translate("studio.ui.page_warnings");
    node.append(" ", createElement("span", { className: "badge layout-badge", role: "img", title, ariaLabel: title }, "!"));
  }
  return Object.assign(node, { ariaCurrent: page === currentPage ? "true" : null });
}

function createFailureItem(page) {
  const reason = page.content.isInterrupted ? translate("studio.ui.reload_to_retry") : page.content;
  const code = isRead(page) ? "studio.ui.page_stale" : "studio.ui.page_failed";
  return createElement("li", {}, translate(code, { title: formatPageTitle(page), reason }));
}

function createFileItem(file) {
  const removeButton = createButton(translate("studio.ui.remove"), () => removeFiles(file.id), "quiet");
  removeButton.ariaLabel = translate("studio.ui.remove_file", { name: file.name });
  const className = file === currentPage?.file ? "row chosen" : "row";
  return createElement(
    "li",
    { className },
    createElement("b", {}, file.name),
    ...file.pages.filter(isRead).map(createPageButton),
    removeButton,
  );
}

function renderProgress() {
  const pages = getAllPages();
  const unreadPages = pages.filter(needsReading);
  const readCount = pages.length - unreadPages.length;
  getElement("read-busy").hidden = !unreadPages.length && !pendingUploadCount;
  getElement("read-progress").value = readCount / (pages.length + pendingUploadCount || 1);
  getElement("read-status").textContent = unreadPages.length
    ? translate("studio.ui.reading_page", { title: formatPageTitle(unreadPages[0]), count: unreadPages.length })
    : translate("studio.ui.uploading");
}

function renderDownloads() {
  const pages = getDownloadFiles().flatMap((file) => file.pages);
  const isReady = pages.some(isRead) && !pages.some(needsReading);
  getElement("downloads").hidden = !files.length;
  getElement("only-this").parentNode.hidden = files.length < 2;
  getElement("only-this-name").textContent = translate("studio.ui.only_this_file", { name: activeFile?.name ?? "" });
  getElement("get-xlsx").disabled = getElement("get-csv").disabled = !isReady;
  const notes = csvNotes.map((note) => localize(note));
  if (getElement("csv-notes").textContent !== notes.join(""))
    getElement("csv-notes").replaceChildren(...notes.map((note) => createElement("li", {}, note)));
}

async function downloadSpreadsheet(kind) {
  const [first, ...others] = getDownloadFiles();
  const file = others.length ? null : first.id;
  const download = (route, query) => enqueueRequest(() => requestAfterPending("GET", route, query));
  const notes = kind === "csv" ? await download("read/csv-notes", { file }) : [];
  const sheet = notes && (await download("read/spreadsheet", { kind, file }));
  if (!sheet) return;
  csvNotes = notes;
  render();
  const name = others.length ? "inkfit" : first.name.replace(/\.\w+$/, "");
  saveBlob(sheet, `${name}.${kind}`);
}

function render() {
  if (!files.length) csvNotes = [];
  getElement("read-invitation").hidden = files.length > 0;
  getElement("remove-all").hidden = !files.length;
  getElement("photo-title").textContent = currentPage ? formatPageTitle(currentPage) : "";
  // A button that is replaced while pressed loses the click.
  if (!isPressed) replaceItems(getElement("read-list"), files.map(createFileItem));
  getElement("read-failures").replaceChildren(
    ...getAllPages()
      .filter((page) => page.content && (!isRead(page) || page.content.isInterrupted))
      .map(createFailureItem),
  );
  getElement("pending-corrections").hidden = !saveError;
  if (saveError)
    getElement("pending-corrections").textContent = translate("studio.ui.pending_corrections", {
      count: listPending().length,
      reason: saveError,
    });
  renderProgress();
  renderSettings();
  renderDownloads();
  renderEditor();
  renderGridTools();
}

getElement("read-list").onmousedown = () => {
  isPressed = true;
  const release = () => {
    isPressed = false;
    setTimeout(render); // after the click
  };
  addEventListener("mouseup", release, { once: true });
};
getElement("remove-all").onclick = () => removeFiles();
getElement("get-xlsx").onclick = () => downloadSpreadsheet("xlsx");
getElement("get-csv").onclick = () => downloadSpreadsheet("csv");
getElement("only-this").onchange = () => {
  if (isSingleFile() && activeFile !== currentPage.file) openPage(activeFile.pages.findLast(isRead));
  else render();
};

onState(() => {
  getElement("read-directory").textContent = translate("studio.ui.uploads_directory", { path: state.directory });
  render();
});
onCellChange(() => {
  awaitedFile = null; // do not move a user who has continued checking to another file
  render();
});
onUploadsChange(() => {
  restoreSelection(awaitedFile);
  render();
});
