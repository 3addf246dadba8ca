// The entry point: tabs, language, and routing of opened, dropped or pasted files.
import "./correct.js";
import { getElement } from "./dom.js";
import { onFiles } from "./files.js";
import { createMessage, initializeLanguage } from "./i18n.js";
import { enterRead, readFiles, syncRead } from "./read.js";
import { describeChange, notifyStateListeners, onState, refreshState, state, undoChange } from "./store.js";
import { addExampleFiles } from "./teach.js";
import { clearToast, showError, showNotice } from "./toast.js";
import { onTokenChange } from "./token.js";
import { pollTraining, warmUpWorker } from "./training.js";
import { predictFiles } from "./try.js";

const PAGES = ["try", "teach", "correct", "read"];

const getCurrentPage = () => PAGES.find((page) => location.hash === `#${page}`) ?? "try";

function renderTabs() {
  for (const page of PAGES) {
    const isCurrent = page === getCurrentPage();
    getElement(`${page}-page`).hidden = !isCurrent;
    document.querySelector(`nav [href="#${page}"]`).ariaCurrent = isCurrent ? "page" : null;
  }
  if (getCurrentPage() === "read") enterRead();
  if (getCurrentPage() === "teach") warmUpWorker();
}

// The first click may move another example's button under the pointer, so a double click counts once.
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button, label, a")) return;
  event.preventDefault();
  event.stopPropagation();
}

onFiles((files, target) => {
  if (!files.length) return showError(createMessage("studio.ui.empty_directory"));
  if (getCurrentPage() === "teach") return addExampleFiles(files, target);
  if (getCurrentPage() === "read") return readFiles(files);
  location.hash = "try";
  predictFiles(files);
});
addEventListener("hashchange", () => {
  showNotice(null);
  renderTabs();
});
addEventListener("click", ignoreRepeatedClick, true);
onState(() => {
  const title = state.last_change ? describeChange(state.last_change) : "";
  for (const node of document.querySelectorAll(".undo")) Object.assign(node, { onclick: undoChange, disabled: !title, title });
});

initializeLanguage(() => {
  showNotice(null); // errors are rendered again, but a notice is plain text
  notifyStateListeners();
});

async function connect() {
  if (!(await refreshState())) return;
  syncRead();
  renderTabs();
  pollTraining();
}

onTokenChange(() => {
  clearToast();
  connect();
});
addEventListener("focus", syncRead); // another tab may have saved corrections
await connect();
