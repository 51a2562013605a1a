// Handling control changes: a knob regenerates the user's completion, other controls regenerate all.

import {
  buildPlaygroundReset,
  getCardContent,
  getSelectedToken,
  haveSameSharedParams,
} from "./completions.js";
import { DATA } from "./data.js";
import { $, getRandomUint32, onAction, onEvent } from "./dom.js";
import { triggerGradioEvent } from "./gradio.js";
import { needsRetry, resendRequest } from "./results.js";
import { state, updateState, watchView } from "./store.js";

const DEBOUNCE_MS = { knob: 200, typing: 450, release: 40 };
const timers = { debounce: 0 };

/** @param {number} delayMs */
function restartDebounce(delayMs) {
  clearTimeout(timers.debounce);
  timers.debounce = setTimeout(
    () => updateState({ isDebouncing: false, isAdjustingKnob: state.isAdjustingKnob && state.isDragging }),
    delayMs,
  );
}

/**
 * The state changes that apply `values`. If a shared parameter changes, they reset the Playground.
 * @type {(values: Partial<Controls>) => Partial<State>}
 */
export function buildControlChanges(values) {
  const controls = { ...state.controls, ...values };
  if (haveSameSharedParams(controls, state.controls)) return { controls };
  const seedIndex = controls.seed === state.controls.seed ? state.seedIndex : 0;
  return { ...buildPlaygroundReset(), controls, seedIndex };
}

/**
 * Set controls programmatically, without a debounce. `changes` are applied in the same update.
 * @type {(values: Partial<Controls>, changes?: Partial<State>) => void}
 */
export function setControls(values, changes = {}) {
  const idleFlags = { isDebouncing: false, isAdjustingKnob: false, isComposing: false, isTraining: false };
  updateState({ ...buildControlChanges(values), ...idleFlags, ...changes });
  triggerGradioEvent("set_controls");
}

/** @param {string[]} names */
export const getControlValues = (names) => names.map((name) => state.controls[name]);

/**
 * A prompt that the user typed is kept; an example prompt is replaced with the new model's.
 * @param {string} model
 */
function switchModel(model) {
  const { prompt, max_new_tokens } = state.controls;
  const [previous, next] = [DATA.models[state.controls.model], DATA.models[model]];
  setControls({
    model,
    prompt: previous.examples.includes(prompt) ? next.examples[0] : prompt,
    max_new_tokens: previous.length === next.length ? max_new_tokens : next.length,
  });
}

/**
 * The state changes that record the completion and the selected token before a knob adjustment.
 * @returns {Partial<State>}
 */
function buildSnapshot() {
  const [own, token] = [getCardContent("own"), getSelectedToken()];
  const selection = token && { card: token.card, before: token.content.completion.ids.slice(0, token.index) };
  return {
    ...(own?.isSelectable && own.isFinished && { previousTokenIds: own.completion.ids }),
    ...(selection && { selection }),
  };
}

/** @type {(name: string, value: unknown) => void} */
function adjustKnob(name, value) {
  const own = getCardContent("own");
  // Greedy is temperature 0, so a new temperature overrides it.
  const knobs = { ...state.whatIfKnobs, ...(name === "temperature" && { greedy: false }), [name]: value };
  updateState({
    ...(!state.isAdjustingKnob && buildSnapshot()),
    ...buildControlChanges({ [name]: value }),
    whatIfKnobs: state.selection.card === "own" ? null : knobs,
    previewMode: own?.isSelectable ? (own.generation.metadata.live ? "live" : "onRelease") : null,
    isAdjustingKnob: true,
    isDebouncing: true,
  });
  restartDebounce(DEBOUNCE_MS.knob);
}

/**
 * The last three prompts that the user typed, `prompt` first. It replaces the one that was edited.
 * @param {string} prompt
 */
function prependRecentPrompt(prompt) {
  const others = (state.recentPrompts ?? []).filter(
    (text) => ![prompt, state.controls.prompt].includes(text),
  );
  return [prompt, ...others].slice(0, 3);
}

/**
 * Gradio calls this on every change, including those that `setControls` has already applied.
 * @type {(name: string, value: unknown) => void}
 */
export function handleControlChange(name, value) {
  if (!state.isInitialized || state.controls[name] === value) return;
  if (value === null && DATA.sliders.includes(name)) return; // its number input is being retyped
  if (name === "model") return switchModel(String(value));
  if (name === "chat") return setControls({ chat: Boolean(value) });
  if (DATA.knobs.includes(name)) return adjustKnob(name, value);
  const recentPrompts = name === "prompt" && value ? prependRecentPrompt(String(value)) : state.recentPrompts;
  updateState({ ...buildControlChanges({ [name]: value }), recentPrompts, isDebouncing: true });
  restartDebounce(DEBOUNCE_MS.typing);
}

/**
 * Gradio passes every control's value, because `handleControlChange` may not have run yet.
 * @type {(button: "generate" | "newSeed", names: string[], values: unknown[]) => void}
 */
export function handleButtonClick(button, names, values) {
  if (!state.isInitialized) return;
  for (const [i, name] of names.entries()) handleControlChange(name, values[i]);
  setControls(button === "newSeed" ? { seed: getRandomUint32() % 100000 } : {}, { previewMode: null });
  for (const name of /** @type {const} */ (["own", "presets"])) resendRequest(name);
  for (const name of /** @type {const} */ (["branch", "panel", "baselines", "scores"]))
    if (needsRetry(name)) resendRequest(name);
}

function endDrag() {
  if (!state.isDragging) return;
  updateState({ isDragging: false, isDebouncing: true }); // the slider's last change event may follow
  restartDebounce(DEBOUNCE_MS.release);
}

onEvent("pointerdown", "#controls [type=range]", () => {
  $("#prompt textarea").blur(); // a touch would keep the focus there, and the IME composition open
  updateState({ isDragging: true });
});
for (const type of ["pointerup", "pointercancel", "touchend", "blur"]) addEventListener(type, endDrag);

onEvent("compositionstart", "#prompt", () => updateState({ isComposing: true }));
onEvent("compositionend", "#prompt", () => {
  updateState({ isComposing: false, isDebouncing: true });
  restartDebounce(DEBOUNCE_MS.typing);
});

function renderControls() {
  const { greedy, temperature, model } = state.controls;
  $("#controls").classList.toggle("greedy", greedy === true);
  $("#controls").classList.toggle("zero-temperature", temperature === 0);
  $("#controls").classList.toggle("chat-model", DATA.models[model]?.chat === true);
  $("#controls").classList.toggle("open", state.showMoreControls);
  $("#more").ariaExpanded = String(state.showMoreControls);
}

watchView("more", () => [state.controls, state.showMoreControls], renderControls);

onAction("more", () => updateState({ showMoreControls: !state.showMoreControls }));
