// The modal dialog: a link or code to copy, or a confirmation.

import { $, createElement, onAction } from "./dom.js";
import { createNotice, createText, translateMessage } from "./i18n.js";
import { state, updateState, watchView } from "./store.js";

function renderDialog() {
  const dialog = /** @type {HTMLDialogElement} */ ($("#dialog"));
  if (!state.dialog) {
    dialog.onclose = () => dialog.open || updateState({ dialog: null }); // Escape closes it too
    return dialog.close();
  }
  const { title, message, snippets = {}, action } = state.dialog;
  const sections = Object.entries(snippets).map(([key, textContent]) => {
    const section = createElement("section");
    const copyButton = createText("button", { key: "page.copy" }, "plain", { action: "copy" });
    section.append(createText("h3", { key }), copyButton, createElement("pre", { textContent }));
    return section;
  });
  $("#dialog-title").replaceChildren(createText("span", { key: title }));
  $("#dialog-body").replaceChildren(
    ...(message ? [createNotice(message)] : []),
    ...sections,
    ...(action ? [createText("button", { key: title }, "plain primary", { action })] : []),
  );
  dialog.showModal();
}

watchView("overlays", () => [state.dialog], renderDialog);

onAction("closeDialog", () => updateState({ dialog: null }));
onAction("copy", (_, button) => {
  // navigator.clipboard is undefined over plain HTTP, which a classroom network uses.
  getSelection()?.selectAllChildren(button.nextElementSibling ?? button);
  if (document.execCommand("copy")) button.textContent = translateMessage("page.copied");
});
