// The scoring view, which replaces the cards: the user's continuation beside two baseline completions.

import { getSeeds, isIdle, pickPromptParams, pickSharedParams } from "./completions.js";
import { pickKnobs } from "./data.js";
import { $, $$, onAction, onEvent, scrollWithin } from "./dom.js";
import { createText } from "./i18n.js";
import { defineResult, getStatus, isCurrent, isDeepEqual } from "./results.js";
import { bindHtml, bindStatus } from "./status.js";
import { isTabVisible, state, updateState, watchValue, watchView } from "./store.js";

const VIEW = "writing";
const isVisible = () => state.showScoring && isTabVisible("playground");
/** @type {() => HTMLTextAreaElement} */
const getTextarea = () => $("#continuation");

defineResult("baselines", {
  handler: "generate_baselines",
  buildRequest: () => ({ ...pickSharedParams(state.controls), seed: getSeeds()[state.seedIndex] }),
  isReady: () => isVisible() && isIdle(),
});
defineResult("scores", {
  handler: "score_texts",
  buildRequest() {
    if (!state.baselines.response || !isCurrent("baselines")) return null;
    const { greedy, sampled } = state.baselines.response;
    const texts = { text: state.continuation ?? "", greedy_ids: greedy, sampled_ids: sampled };
    return { ...pickPromptParams(state.controls), ...pickKnobs(state.controls), ...texts };
  },
  isReady: () => isVisible() && !state.isTraining,
  // Once an estimate has arrived, the rest of the request is slow, so a change aborts it.
  isThrottled: () => !isDeepEqual(state.scores.partial?.request, state.scores.request),
});

function renderVisibility() {
  $("#writing").hidden = !state.showScoring;
  for (const stage of $$("#stage")) stage.hidden = state.showScoring;
}

function renderPrompt() {
  const characters = [...state.controls.prompt.replaceAll("\n", "↵")];
  $("#writing-prompt").textContent = (characters.length > 28 ? "…" : "") + characters.slice(-28).join("");
}

function renderContinuation() {
  const value = state.continuation ?? "";
  if (getTextarea().value !== value) getTextarea().value = value;
}

bindHtml(VIEW, "scores", "#scores-body", () => state.scores.partial ?? state.scores.response);
bindStatus(VIEW, "baselines");
bindStatus(VIEW, "scores");
const hasBaselines = () => getStatus("baselines") === "done";
watchValue(VIEW, hasBaselines, (show) => $("#scores-status").toggleAttribute("hidden", !show));
watchView(VIEW, () => [state.showScoring, state.mountCounts.playground], renderVisibility);
watchView(VIEW, () => [state.controls.prompt], renderPrompt);
watchView(VIEW, () => [state.continuation], renderContinuation);

/** @param {Element | null | undefined} token */
function showTokenDetails(token) {
  if (!(token instanceof HTMLElement)) return;
  const column = /** @type {HTMLElement} */ (token.closest(".scored"));
  const { p, rank, bits, cut } = token.dataset;
  for (const previous of $$(".pointed", column)) previous.classList.remove("pointed");
  token.classList.add("pointed");
  const label = token.textContent.replaceAll(" ", "␣");
  const values = { token: label, p, rank, bits, stage: { key: `knob.${cut}.label` } };
  const details = $(".token-readout", column);
  delete details.dataset.t;
  details.replaceChildren(createText("span", { key: cut ? "writing.token_cut" : "writing.token", values }));
}

onEvent("pointerover", ".token-bars > span", showTokenDetails);
onEvent("keydown", ".token-bars", (bars, event) => {
  const current = bars.querySelector(".pointed");
  const [first, last] = [bars.firstElementChild, bars.lastElementChild];
  const neighbors = { ArrowRight: current?.nextElementSibling, ArrowLeft: current?.previousElementSibling };
  if (!(event.key in neighbors || event.key === "Home" || event.key === "End")) return;
  event.preventDefault();
  const token = { ...neighbors, Home: first, End: last }[event.key] ?? current ?? first;
  showTokenDetails(token);
  if (token instanceof HTMLElement) scrollWithin(token, ".token-bars");
});

onEvent("input", "#continuation", () => updateState({ continuation: getTextarea().value || null }));
onAction("showScoring", (value) => {
  updateState({ showScoring: Boolean(value) });
  (value ? getTextarea() : $("#stage [data-action=showScoring]")).focus();
});
