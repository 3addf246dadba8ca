// The Read page's files, synchronized with the server. A page's `content` is null until it is read.
import { createMessage } from "./i18n.js";
import { addPending, deletePending, listPending } from "./pending.js";
import { encodeJson, requestOrReport, sendRequest } from "./store.js";
import { showError, showNotice } from "./toast.js";

const RETRY_MILLISECONDS = 2000;
const PERMANENT_STATUSES = [404, 409, 422];

const listeners = [];
let retryTimer;
let isReading = false;
let requestQueue = Promise.resolve();

export let files = [];
export let settings = { columns: {}, roster: [] };
export let missingNames = []; // of the roster
export let canUndo = false;
export let pendingUploadCount = 0;
export let saveError = null; // the error that keeps corrections pending

export const onUploadsChange = (listener) => listeners.push(listener);
const notifyListeners = () => listeners.forEach((listener) => listener());

export const getAllPages = () => files.flatMap((file) => file.pages);
export const isRead = (page) => Boolean(page.content?.size);
// A page is stale if it was read with other settings. It stays visible until it is read again.
export const needsReading = ({ content }) => !content || (content.is_stale && !content.isInterrupted);
export const getPageAddress = (page) => ({ file: page.file.id, page: page.number });
export const getCellAddress = (cell) => ({ ...getPageAddress(cell.page), cell: cell.id });
export const findCell = ({ file, page, cell }) =>
  files.find(({ id }) => id === file)?.pages[page - 1]?.cells.find(({ id }) => id === cell);
export const getCellText = (cell) => cell.correction ?? cell.text;
export const needsCheck = (cell) => cell.unsure && cell.correction === null && !cell.is_omitted;
export const isEmptyAndUnsure = (cell) => needsCheck(cell) && !cell.text;

// Requests run in order, so the last correction wins and a download includes all of them.
export const enqueueRequest = (task) => (requestQueue = requestQueue.then(task));

// Sets a page's `blocks`, from top to bottom: its tables, and each line as a table of one cell.
// Cells keep their objects, because the current cell and the history refer to them.
function setPageContent(page, content) {
  const knownCells = new Map(page.cells?.map((cell) => [cell.id, cell]));
  const mergeCell = (cell) => Object.assign(knownCells.get(cell.id) ?? {}, cell);
  const lines = (content?.lines ?? []).map((line) => ({ isLine: true, rows: [[mergeCell(line)]] }));
  const tables = (content?.tables ?? []).map((rows) => ({ rows: rows.map((cells) => cells.map(mergeCell)) }));
  const getTop = ({ rows }) => Math.min(...rows.flat().map((cell) => cell.box[1]));
  const blocks = [...lines, ...tables].sort((first, second) => getTop(first) - getTop(second));
  for (const block of blocks) {
    block.rows.forEach((cells, row) => cells.forEach((cell, column) => Object.assign(cell, { page, block, row, column })));
  }
  const cells = blocks.flatMap(({ rows }) => rows.flat()).map((cell, index) => Object.assign(cell, { index }));
  return Object.assign(page, { content, blocks, cells });
}

function parseFile({ id, name, pages }) {
  const file = { id, name };
  file.pages = pages.map((content, index) => setPageContent({ file, number: index + 1 }, content));
  return file;
}

function setFiles(list) {
  files = list.toSorted((first, second) => (first.id < second.id ? -1 : 1));
  notifyListeners();
  readPendingPages();
}

async function readPendingPages() {
  if (isReading) return;
  isReading = true;
  let hasNewPage = false;
  for (let page; (page = getAllPages().find(needsReading));) {
    const wasRead = isRead(page);
    const content = await requestOrReport("POST", "read/page", getPageAddress(page));
    // Only this tab holds such a failure, so a reload tries the page again.
    if (!isRead(page)) setPageContent(page, content ?? { isInterrupted: true });
    // The response may lack edits made since the request, so the new texts arrive with the list.
    else if (wasRead) Object.assign(page.content, { is_stale: !content, isInterrupted: !content });
    hasNewPage ||= Boolean(content) && isRead(page);
    notifyListeners();
  }
  isReading = false;
  if (hasNewPage) loadFiles(); // a new page may change the columns and warnings of its form's other pages
}

// Updates a listed file in place, because the current page refers to its objects.
function mergeFile(latest, hasNewSettings) {
  const file = files.find(({ id }) => id === latest.id);
  if (!file) return parseFile(latest);
  for (const [index, page] of file.pages.entries()) {
    const content = latest.pages[index];
    // Without this, a page that cannot be read again would be retried endlessly.
    if (content?.is_stale && !hasNewSettings) content.isInterrupted = page.content?.isInterrupted;
    if (content || !isRead(page)) setPageContent(page, content);
  }
  return file;
}

function applyFileList(payload) {
  const hasNewSettings = JSON.stringify(payload.settings) !== JSON.stringify(settings);
  [settings, missingNames] = [payload.settings, payload.missing_names];
  files = payload.files.map((file) => mergeFile(file, hasNewSettings));
  const pendingCorrections = listPending();
  canUndo = payload.can_undo || pendingCorrections.length > 0;
  for (const { address, text } of pendingCorrections) Object.assign(findCell(address) ?? {}, { correction: text });
  setFiles(files);
}

export function loadFiles() {
  return enqueueRequest(async () => {
    await sendPending();
    const payload = await requestOrReport("GET", "read/files");
    if (payload) applyFileList(payload);
  });
}

// Sends a request whose result depends on every correction. Call it inside `enqueueRequest`.
export const requestAfterPending = async (method, route, query, body) =>
  (await sendPending()) ? requestOrReport(method, route, query, body) : showError(saveError);

// Returns the server's description of the edit, if there was one.
export function sendEdit(route, query, body) {
  return enqueueRequest(async () => {
    const payload = await requestAfterPending("POST", route, query, body);
    if (payload) applyFileList(payload);
    return payload?.edit;
  });
}

// Returns the new file, or null.
export function addFile(body) {
  pendingUploadCount += 1;
  notifyListeners();
  return enqueueRequest(async () => {
    const payload = await requestOrReport("POST", "read/add", { name: body.name }, body);
    const file = payload && parseFile(payload);
    pendingUploadCount -= 1;
    setFiles(file ? [...files, file] : files);
    return file;
  });
}

function reportRejection({ address, text }, error) {
  const cell = findCell(address);
  if (error.status !== 409) return showError(createMessage("studio.ui.not_saved", { reason: error }));
  if (cell) cell.correction = error.payload.correction;
  showError(
    createMessage("studio.ui.correction_conflict", {
      text: text ?? cell?.text ?? "",
      correction: error.payload.correction ?? cell?.text ?? "",
    }),
  );
}

// Sends the pending corrections in order, and returns whether all were sent. Call it inside `enqueueRequest`.
async function sendPending() {
  clearTimeout(retryTimer);
  // All tabs share the queue; the lock prevents two of them from sending one correction.
  saveError = await navigator.locks.request("corrections", async () => {
    for (let pending; (pending = listPending()[0]); deletePending(pending)) {
      const { address, text, previous } = pending;
      try {
        await sendRequest("POST", "read/correct", address, encodeJson({ text, previous }));
      } catch (error) {
        if (!PERMANENT_STATUSES.includes(error.status)) return error;
        reportRejection(pending, error);
      }
    }
    return null;
  });
  if (saveError) retryTimer = setTimeout(enqueueRequest, RETRY_MILLISECONDS, sendPending);
  notifyListeners();
  return !saveError;
}

// Updates optimistically, so typing never waits. The server accepts it only if it still has `previous`.
export function correctCell(cell, text, previous = cell.correction) {
  addPending({ address: getCellAddress(cell), text, previous });
  cell.correction = text;
  canUndo = true;
  showNotice(null); // its Undo would now revert this correction
  notifyListeners();
  enqueueRequest(async () => {
    if (!(await sendPending()) || !settings.roster.length) return;
    missingNames = (await requestOrReport("GET", "read/missing-names")) ?? missingNames;
    notifyListeners();
  });
}
