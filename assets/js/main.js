// The entry point: initialization, the language and the tab. ui/page.py has Gradio call the exports.

import "./captions.js";
import "./selection.js";
import "./dialog.js";
import "./examples.js";
import "./inside.js";
import "./panel.js";
import "./pins.js";
import "./ratings.js";
import "./sweep.js";
import "./training.js";
import "./worksheet.js";
import "./scoring.js";
import { $$, onAction } from "./dom.js";
import { triggerGradioEvent } from "./gradio.js";
import { translateElements, translateMessage } from "./i18n.js";
import { switchLanguage } from "./lesson.js";
import { loadCurrentUrl } from "./link.js";
import { state, updateState, watchState } from "./store.js";

export { getControlValues, handleButtonClick, handleControlChange } from "./controls.js";
export { connectGradio } from "./gradio.js";

/** @type {(view: string, root: HTMLElement) => void} */
export function mountView(view, root) {
  translateElements(root);
  updateState({ mountCounts: { ...state.mountCounts, [view]: (state.mountCounts[view] ?? 0) + 1 } });
}

/** @param {string} tab */
export const selectTab = (tab) => updateState({ tab });

/** @type {(field: "language" | "tab", choices: Record<string, unknown>) => unknown} */
export const selectByState = (field, choices) => choices[state[field]];

function renderLanguage() {
  document.documentElement.lang = state.language;
  document.title = translateMessage("page.title");
  translateElements(document);
  for (const button of $$("[data-action=language]")) button.hidden = button.lang === state.language;
  triggerGradioEvent("set_language");
}

function renderTab() {
  document.documentElement.dataset.tab = state.tab;
  triggerGradioEvent("set_tab");
}

// Gradio mounts its components in no fixed order.
const INITIAL_VIEWS = ["step", "corner", "overlays", "examples", "more", "playground"];
const isMounted = () => state.isGradioConnected && INITIAL_VIEWS.every((view) => view in state.mountCounts);
watchState(() => [isMounted()], loadCurrentUrl);
watchState(() => [state.isInitialized, state.language], renderLanguage);
watchState(() => [state.isInitialized, state.tab], renderTab);

onAction("language", (language) => {
  switchLanguage(language);
  $$("[data-action=language]:not([hidden])")[0]?.focus();
});
