// Pinning: replacing a preset's knobs with the user's.

import { DATA, pickKnobs } from "./data.js";
import { $, onAction } from "./dom.js";
import { state, updateState, watchPlayground } from "./store.js";

function getEnabledKnobs() {
  const entries = Object.entries(pickKnobs(state.controls));
  return Object.fromEntries(entries.filter(([name, value]) => value !== DATA.off[name]));
}

function renderPins() {
  $("#unpin").hidden = !Object.keys(state.pinned).length;
  $("#stage").classList.toggle("without-greedy", "A" in state.pinned);
}

watchPlayground(() => [state.pinned], renderPins);

onAction("pin", (preset) => updateState({ pinned: { ...state.pinned, [preset]: getEnabledKnobs() } }));
onAction("unpin", () => {
  updateState({ pinned: {} });
  $("#seeds [aria-pressed=true]").focus({ preventScroll: true });
});
