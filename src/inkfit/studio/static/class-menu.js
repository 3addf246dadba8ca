// A select element of classes whose choice moves or saves a file.
import { createButton } from "./dom.js";
import { translate } from "./i18n.js";

// A closed select fires `change` for each arrow key or letter, so such a choice needs Enter or
// the returned button, which must follow `select` in the document.
export function addClassMenuHandlers(select, onConfirm) {
  let isKeyDown = false;
  const confirmChoice = () => {
    const name = select.value;
    select.value = "";
    if (name) onConfirm(name);
  };
  select.onkeydown = (event) => {
    isKeyDown = event.key !== "Enter";
    if (event.key === "Escape") select.value = "";
    if (event.key !== "Enter" || !select.value) return;
    event.preventDefault();
    confirmChoice();
  };
  select.onkeyup = select.onpointerdown = select.onblur = () => (isKeyDown = false);
  select.onchange = () => isKeyDown || confirmChoice();
  const confirmButton = createButton(translate("studio.ui.confirm"), confirmChoice, "confirm-class");
  confirmButton.dataset.i18n = "studio.ui.confirm";
  return confirmButton;
}
