// Receiving files from file inputs, the clipboard, and drag and drop.
import { getElement } from "./dom.js";

const promisify = (method) => new Promise((resolve, reject) => method(resolve, reject));

// Lists the files of a dropped directory recursively, each with its `path`.
async function listFiles(entry) {
  if (entry.name.match(/^\.[a-z_]/i)) return []; // hidden, as .DS_Store is
  if (entry.isFile) return [Object.assign(await promisify(entry.file.bind(entry)), { path: entry.fullPath.slice(1) })];
  const reader = entry.createReader();
  const children = [];
  for (let batch; (batch = await promisify(reader.readEntries.bind(reader))).length;) children.push(...batch);
  children.sort((first, second) => first.name.localeCompare(second.name, undefined, { numeric: true }));
  return (await Promise.all(children.map(listFilesOrEmpty))).flat();
}

// An unreadable entry becomes an empty file, so it is reported with the other invalid files.
const listFilesOrEmpty = (entry) => listFiles(entry).catch(() => [new File([], entry.name)]);

async function listDroppedFiles(items) {
  const fileLists = items.map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? listFilesOrEmpty(entry) : item.getAsFile();
  });
  return (await Promise.all(fileLists)).flat();
}

// Spreadsheets and word processors add an image of the text that is copied; file managers add the file's name as text.
function listPastedFiles(clipboard) {
  const text = clipboard.getData("text/plain");
  const files = [...clipboard.files];
  return !text || files.some(({ name }) => text.includes(name) || text.startsWith("file:")) ? files : [];
}

// Calls `listener` with the files and, for a drop, its target. An empty directory yields no files.
export function onFiles(listener) {
  const emitFiles = (files) => files.length && listener([...files]);
  for (const opener of document.querySelectorAll("[data-opens]")) {
    const input = getElement(opener.dataset.opens);
    opener.onclick = () => input.click();
    input.onchange = () => {
      emitFiles(input.files);
      input.value = "";
    };
  }
  addEventListener("paste", (event) => emitFiles(listPastedFiles(event.clipboardData)));
  addEventListener("dragover", (event) => {
    event.preventDefault();
    document.body.classList.add("dropping");
  });
  addEventListener("dragleave", () => document.body.classList.remove("dropping"));
  addEventListener("drop", async (event) => {
    event.preventDefault();
    document.body.classList.remove("dropping");
    const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
    if (items.length) listener(await listDroppedFiles(items), event.target);
  });
}
