// The Correct page: reviewing the examples whose label may be wrong.
import { addClassMenuHandlers } from "./class-menu.js";
import { createButton, createClassOptions, createElement, getElement, replaceItems } from "./dom.js";
import { translate } from "./i18n.js";
import { applyChange, createThumbnail, moveExamples, onState, state } from "./store.js";

function createIssueItem({ name: example, version, label, likely }) {
  const moveToClass = (name) => moveExamples([example], name);
  const removeExample = () => moveExamples([example]);
  const confirmLabel = () => applyChange("confirm", { example, label });
  const otherClasses = state.classes.map(({ name }) => name).filter((name) => name !== label && name !== likely);
  const classMenu = createElement(
    "select",
    { ariaLabel: translate("studio.ui.other_class"), hidden: !otherClasses.length },
    ...createClassOptions(otherClasses, translate("studio.ui.other_class")),
  );
  return createElement(
    "li",
    {},
    createThumbnail(example, version),
    createElement(
      "div",
      {},
      translate("studio.ui.label_issue", { label, prediction: likely }),
      createElement("p", { className: "note" }, example.normalize()),
    ),
    createElement(
      "div",
      { className: "row" },
      createButton(translate("studio.ui.move_to", { name: likely }), () => moveToClass(likely), "primary"),
      classMenu,
      addClassMenuHandlers(classMenu, moveToClass),
      createButton(translate("studio.ui.remove"), removeExample),
      createButton(translate("studio.ui.confirm_label"), confirmLabel, "quiet"),
    ),
  );
}

let renderedKey;

onState(() => {
  const labelIssues = state.label_issues;
  getElement("suspects-note").textContent = translate(
    !labelIssues ? "studio.ui.train_first" : labelIssues.length ? "studio.ui.label_issues_hint" : "studio.ui.no_label_issues",
  );
  getElement("suspect-count").textContent = labelIssues?.length;
  getElement("suspect-count").hidden = !labelIssues?.length;
  // Rebuilding an unchanged list would discard a class that is selected but not yet confirmed.
  const key = JSON.stringify([labelIssues, state.classes.map(({ name }) => name), translate("studio.ui.remove")]);
  if (key === renderedKey) return;
  renderedKey = key;
  replaceItems(getElement("suspects"), labelIssues?.map(createIssueItem) ?? []);
});
