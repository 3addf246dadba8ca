// The Teach page's list of classes: choosing, adding, renaming, and moving their examples.
import { addClassMenuHandlers } from "./class-menu.js";
import { createButton, createClassOptions, createElement, getElement, replaceItems } from "./dom.js";
import { translate } from "./i18n.js";
import { applyChange, createThumbnail, moveExamples, notifyStateListeners, onState, pendingActionCount, state } from "./store.js";

const INITIAL_VISIBLE_COUNT = 30;
const VISIBLE_COUNT_STEP = 500;

const visibleCounts = new Map(); // by class, after "Show more"
let selected = new Set();

export let activeClass; // the class that new examples go to

const normalizeName = (name) => name.normalize().trim();

function selectClass(name) {
  activeClass = name;
  notifyStateListeners();
}

// Selects optimistically, so a drawing that is added before the response goes to the new class.
async function applyAndSelect(name, route, query) {
  const previousClass = activeClass;
  const succeeded = applyChange(route, query);
  selectClass(name);
  if (await succeeded) return true;
  selectClass(previousClass);
  return false;
}

function renameClass(name) {
  const to = normalizeName(prompt(translate("studio.ui.rename_hint"), name) ?? "");
  if (to && to !== name) applyAndSelect(name === activeClass ? to : activeClass, "rename-class", { name, to });
}

function moveSelected(name) {
  moveExamples([...selected], name);
  selected.clear();
  notifyStateListeners();
}

function createExampleButton(example, version) {
  const toggle = () => {
    if (!selected.delete(example)) selected.add(example);
    node.ariaPressed = selected.has(example);
    renderSelection();
  };
  const node = createButton(createThumbnail(example, version), toggle);
  return Object.assign(node, { title: example, ariaLabel: example, ariaPressed: selected.has(example) });
}

function createClassItem({ name, count, examples, versions, is_one_burst }) {
  const visibleCount = visibleCounts.get(name) ?? INITIAL_VISIBLE_COUNT;
  const showMore = () => {
    visibleCounts.set(name, visibleCount + VISIBLE_COUNT_STEP);
    notifyStateListeners();
  };
  const label = createElement(
    "label",
    {},
    createElement("input", { type: "radio", name: "class", checked: name === activeClass, onchange: () => selectClass(name) }),
    createElement("span", {}, name),
    createElement("span", { className: "note" }, translate("studio.ui.example_count", { count })),
  );
  const item = createElement(
    "li",
    { className: name === activeClass ? "chosen" : "" },
    createElement(
      "div",
      { className: "row" },
      label,
      createButton(translate("studio.ui.rename"), () => renameClass(name), "quiet"),
      createButton(translate("studio.ui.remove"), () => applyChange("rename-class", { name }), "quiet"),
    ),
    createElement(
      "div",
      { className: "examples" },
      ...examples
        .slice(-visibleCount)
        .toReversed()
        .map((example, index) => createExampleButton(example, versions.at(-1 - index))),
    ),
    count > visibleCount
      ? createButton(
          translate("studio.ui.show_more", { count: Math.min(count - visibleCount, VISIBLE_COUNT_STEP) }),
          showMore,
          "quiet",
        )
      : "",
    is_one_burst ? createElement("p", { className: "note warning" }, translate("studio.ui.one_burst")) : "",
  );
  item.dataset.name = name;
  return item;
}

function renderSelection() {
  getElement("selection").hidden = !selected.size;
  getElement("selection-count").textContent = translate("studio.ui.selected", { count: selected.size });
}

// Scrolls only the list, because the pad must not move during a stroke.
function scrollToActiveClass() {
  const [list, item] = [getElement("classes"), getElement("classes").querySelector(".chosen")];
  if (!item || list.dataset.revealed === activeClass) return;
  list.dataset.revealed = activeClass;
  const top = item.offsetTop - list.scrollTop;
  if (top < 0 || top > list.clientHeight - 40) list.scrollTop = item.offsetTop;
}

getElement("new-class").onsubmit = async (event) => {
  event.preventDefault();
  const name = normalizeName(getElement("class-name").value);
  if (!name) return;
  getElement("class-name").value = "";
  if (!(await applyAndSelect(name, "add-class", { name }))) getElement("class-name").value ||= name;
};
getElement("class-choice").onchange = ({ target }) => selectClass(target.value);
getElement("move-selected").after(addClassMenuHandlers(getElement("move-selected"), moveSelected));
getElement("remove-selected").onclick = () => moveSelected();

onState(() => {
  const names = state.classes.map(({ name }) => name);
  const [typedName, storedName] = state.normalized ?? []; // the server normalizes whitespace
  if (activeClass === typedName) activeClass = storedName;
  if (!pendingActionCount && !names.includes(activeClass)) {
    const [oldName, newName] = state.undone?.names ?? [];
    activeClass = newName === activeClass && names.includes(oldName) ? oldName : names[0];
  }
  selected = new Set(state.classes.flatMap(({ examples }) => examples.filter((example) => selected.has(example))));
  getElement("class-choice").replaceChildren(...names.map((name) => new Option(name, name, false, name === activeClass)));
  getElement("class-choice").hidden = names.length < 2;
  getElement("move-selected").replaceChildren(...createClassOptions(names, translate("studio.ui.move_to_class")));
  getElement("folder-note").textContent = translate("studio.ui.examples_directory", { path: state.directory });
  replaceItems(getElement("classes"), state.classes.map(createClassItem));
  renderSelection();
  scrollToActiveClass();
});
