// All the JavaScript that depends on Gradio's own components. Check it on every Gradio upgrade.

import { DATA } from "./data.js";
import { $, $$ } from "./dom.js";
import { translateMessage } from "./i18n.js";
import { state, updateState, watchState } from "./store.js";

/** @type {{ trigger: (event: string) => void }} gr.HTML's `trigger`, passed in by ui/page.py. */
const gradio = { trigger: () => {} };

/** @param {typeof gradio.trigger} trigger */
export function connectGradio(trigger) {
  gradio.trigger = trigger;
  updateState({ isGradioConnected: true });
}

/**
 * Copy a part of the state into Gradio's components. ui/page.py registers the listeners.
 * @param {"set_controls" | "set_language" | "set_tab"} event
 */
export const triggerGradioEvent = (event) => gradio.trigger(event);

/** @type {(selector: string, name: string, value: string) => void} */
function ensureAttribute(selector, name, value) {
  for (const element of $$(selector))
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
}

/** Gradio labels sliders in English, makes the prompt left-to-right, and lets Tab enter the dropdown. */
function patchAttributes() {
  for (const name of DATA.sliders) {
    const label = translateMessage(`${DATA.knobs.includes(name) ? "knob" : "control"}.${name}.label`);
    ensureAttribute(`#${name} [type=range]`, "aria-label", label);
    ensureAttribute(`#${name} [type=number]`, "aria-label", translateMessage("page.as_number", { label }));
  }
  ensureAttribute("#prompt textarea", "dir", "auto");
  ensureAttribute("#model [role=listbox]", "tabindex", "-1");
}

const observer = new MutationObserver(patchAttributes);
watchState(
  () => [state.isInitialized, state.language],
  () => {
    const options = { subtree: true, childList: true, attributeFilter: ["aria-label", "dir"] };
    for (const selector of ["#controls", "#model"]) observer.observe($(selector), options);
    patchAttributes();
  },
);

// On blur, Gradio sets a slider's empty number input to the minimum. Restore its value before that.
document.addEventListener(
  "blur",
  ({ target: input }) => {
    if (!(input instanceof HTMLInputElement) || input.value) return;
    const name = input.closest(".slider")?.id;
    if (!name) return;
    input.value = String(state.controls[name]);
    input.dispatchEvent(new Event("input", { bubbles: true }));
  },
  { capture: true },
);
