// The "Inside the model" tab.

import { pickModelInput } from "./completions.js";
import { onAction } from "./dom.js";
import { defineResult, isDeepEqual } from "./results.js";
import { bindHtml, bindStatus } from "./status.js";
import { isTabVisible, state, updateState } from "./store.js";

/** @type {(input?: ModelInput | null) => boolean} */
const isCurrentInput = (input) => isDeepEqual(input && pickModelInput(input), pickModelInput(state.controls));

/** The selection lasts until the model or the prompt changes. `back` counts tokens from the end. */
const buildRequest = () => ({
  ...pickModelInput(state.controls),
  block: 0,
  back: 0,
  ...(isCurrentInput(state.insideSelection) && state.insideSelection),
});

/** @param {{ block?: number, back?: number }} changes */
function updateSelection(changes) {
  // A stale response's buttons may refer to a block or token that the current input lacks.
  if (!isCurrentInput(state.inside.response?.request)) return;
  updateState({ insideSelection: { ...buildRequest(), ...changes } });
}

const isReady = () => isTabVisible("inside");
defineResult("inside", { handler: "inspect_model", buildRequest, isReady });
bindHtml("inside", "inside");
bindStatus("inside", "inside");

defineResult("ablation", {
  handler: "render_ablation",
  buildRequest: () => ({ variant: state.variant }),
  isReady,
});
bindHtml("inside", "ablation");
bindStatus("inside", "ablation");

onAction("variant", (variant) => updateState({ variant }));
onAction("block", (block) => updateSelection({ block: Number(block) }));
onAction("position", (offset) => updateSelection({ back: Number(offset) }));
