// The prompt menu: the model's example prompts, and the user's recent ones.

import { setControls } from "./controls.js";
import { DATA } from "./data.js";
import { $, createElement, onAction, onEvent } from "./dom.js";
import { createText } from "./i18n.js";
import { state, watchView } from "./store.js";

/** @type {() => HTMLDetailsElement} */
const getMenu = () => $("#examples");

/** @param {string} prompt */
function createMenuItem(prompt) {
  const textContent = prompt.slice(0, 80).trim().replaceAll("\n", " ");
  return createElement("button", { textContent, dir: "auto" }, { action: "example", value: prompt });
}

function renderMenu() {
  const examples = DATA.models[state.controls.model]?.examples.filter(Boolean) ?? [];
  const items = examples.map(createMenuItem);
  if (state.recentPrompts)
    items.push(createText("small", { key: "page.typed" }), ...state.recentPrompts.map(createMenuItem));
  $("div", getMenu()).replaceChildren(...items);
}

function closeMenu() {
  getMenu().open = false;
  $("summary", getMenu()).focus();
}

watchView("examples", () => [state.controls.model, state.recentPrompts], renderMenu);

onAction("example", (prompt) => {
  setControls({ prompt });
  closeMenu();
});
// A long prompt's textarea collapses on blur, which would move the menu during the click.
onEvent("mousedown", "#examples", (_, event) => event.preventDefault());
onEvent("keydown", "#examples", (_, event) => event.key === "Escape" && closeMenu());
for (const type of /** @type {const} */ (["pointerdown", "focusin"])) {
  onEvent(type, "body", (_, { target }) => {
    const isOutside = state.mountCounts.examples && !getMenu().contains(/** @type {Node} */ (target));
    if (isOutside) getMenu().open = false;
  });
}
