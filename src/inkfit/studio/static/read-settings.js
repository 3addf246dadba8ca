// The Read page's form for the kinds of the columns and the roster, and the names that are missing.
import { currentPage } from "./cell-editor.js";
import { createElement, getElement, replaceItems } from "./dom.js";
import { applyEdit } from "./grid-tools.js";
import { translate } from "./i18n.js";
import { encodeJson, requestOrReport, state } from "./store.js";
import { files, getAllPages, missingNames, needsReading, settings } from "./uploads.js";

const KINDS = ["auto", "numbers", "range", "letters", "text", "symbols"];

const rosterInput = getElement("roster-names");
let draftColumns = {}; // by column index; applied only on submit, because reading takes seconds
let savedKey; // the settings from which the draft was copied
let renderedKey;

function createColumnItem(index, heading) {
  const column = (draftColumns[index] ??= { kind: "auto" });
  const title = translate("studio.ui.settings.column", { number: index + 1 });
  const options = KINDS.map((kind) => new Option(translate(`studio.ui.kind.${kind}`), kind));
  options.push(new Option(translate("studio.ui.kind.model", { name: state.model.name }), "model"));
  // A column keeps its model when the studio shows another one.
  const savedColumn = settings.columns[index];
  if (savedColumn?.kind === "model") {
    const isCurrent = savedColumn.model_path === state.model.path;
    if (!isCurrent) options.push(new Option(translate("studio.ui.kind.saved_model", { name: savedColumn.model_name }), "saved_model"));
    else if (column.kind === "saved_model") column.kind = "model";
  }
  const select = createElement("select", { id: `column-kind-${index}` }, ...options);
  select.value = column.kind;
  const [minimum, maximum] = ["minimum", "maximum"].map((bound) => {
    const placeholder = translate(`studio.ui.settings.${bound}`);
    const input = createElement("input", { type: "number", step: "any", required: true, placeholder, value: column[bound] ?? "" });
    input.oninput = () => (column[bound] = input.valueAsNumber);
    return Object.assign(input, { ariaLabel: `${title}: ${placeholder}` });
  });
  select.onchange = () => {
    column.kind = select.value;
    for (const input of [minimum, maximum]) input.hidden = input.disabled = column.kind !== "range";
  };
  select.onchange();
  const label = createElement("label", { htmlFor: select.id }, title, " ", createElement("span", { className: "note" }, heading));
  return createElement("li", {}, label, select, minimum, maximum);
}

function renderColumns() {
  const headings = currentPage?.content.headings ?? [];
  const key = JSON.stringify([savedKey, headings, state.model.path, document.documentElement.lang]);
  if (key === renderedKey) return; // a control that is replaced loses its open menu
  renderedKey = key;
  const specified = Object.keys(draftColumns).filter((index) => draftColumns[index].kind !== "auto");
  const indices = new Set([...headings.keys(), ...specified.map(Number)]);
  replaceItems(
    getElement("column-kinds"),
    [...indices].map((index) => createColumnItem(index, headings[index] ?? "")),
  );
}

function renderMissingNames() {
  const node = getElement("roster-missing");
  node.hidden = !settings.roster.length || getAllPages().some(needsReading);
  node.classList.toggle("warning", missingNames.length > 0);
  const text = missingNames.length
    ? translate("studio.ui.settings.missing", { count: missingNames.length, names: missingNames.join(", ") })
    : translate("studio.ui.settings.none_missing");
  if (node.textContent !== text) node.textContent = text; // a screen reader announces every change
}

export function renderSettings() {
  getElement("read-settings").hidden = !files.length;
  if (savedKey !== JSON.stringify(settings)) {
    savedKey = JSON.stringify(settings);
    draftColumns = structuredClone(settings.columns);
    for (const column of Object.values(draftColumns)) if (column.kind === "model") column.kind = "saved_model";
    rosterInput.value = settings.roster.join("\n");
  }
  const counts = { columns: Object.keys(settings.columns).length, names: settings.roster.length };
  getElement("settings-summary").textContent = counts.columns || counts.names ? translate("studio.ui.settings.summary", counts) : "";
  if (state) renderColumns();
  renderMissingNames();
}

getElement("open-roster").onclick = () => getElement("roster-file").click();
getElement("roster-file").onchange = async ({ target }) => {
  const [file] = target.files;
  const payload = file && (await requestOrReport("POST", "read/parse-roster", {}, file));
  target.value = "";
  if (payload) rosterInput.value = payload.names.join("\n");
};
getElement("settings-form").onsubmit = async (event) => {
  event.preventDefault();
  const columns = Object.entries(draftColumns)
    .filter(([, { kind }]) => kind !== "auto")
    .map(([index, { kind, minimum, maximum }]) => [index, { kind, minimum, maximum }]);
  const body = encodeJson({ columns: Object.fromEntries(columns), roster: rosterInput.value });
  if (await applyEdit("read/settings", {}, body)) getElement("read-settings").open = false;
};
