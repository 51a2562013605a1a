// The panel with the probability table: it explains the selected token, and starts branches from it.

import {
  buildSelection,
  getCharacterRange,
  getResultName,
  getSeeds,
  getSelectedToken,
  pickPromptParams,
  pickSharedParams,
} from "./completions.js";
import { DATA, pickKnobs } from "./data.js";
import { $, $$, createElement, getRandomUint32, onAction, scrollWithin } from "./dom.js";
import { createText } from "./i18n.js";
import { defineResult, getStatus, needsRetry } from "./results.js";
import { bindHtml, bindStatus } from "./status.js";
import { state, updateState, watchPlayground } from "./store.js";

/** @returns {PanelRequest | null} */
function buildRequest() {
  const { controls, selection, whatIfKnobs, expandedGaps, drawSeed } = state;
  const common = { ...pickPromptParams(controls), opened: expandedGaps, draw_seed: drawSeed };
  const token = getSelectedToken();
  if (!token) {
    if (!needsRetry(getResultName(selection.card))) return null;
    // No completion will arrive, so explain the position at which it would have started.
    const branch = selection.card === "branch" && state.branches.at(-1);
    if (branch) return { ...common, ...pickKnobs(branch), seed: branch.seed, ...selection };
    return { ...common, ...pickKnobs(controls), seed: getSeeds()[state.seedIndex], card: "own", before: [] };
  }
  const { card, index, content } = token;
  const [start, end] = getCharacterRange(content.completion, index);
  return {
    ...common,
    ...(card === "own" ? pickKnobs(controls) : { ...content.group.settings, ...whatIfKnobs }),
    seed: content.seed,
    card,
    before: content.completion.ids.slice(0, index),
    drawn: content.completion.ids[index],
    parts: content.completion.ids.slice(start, end),
    part: index - start,
    what_if: Boolean(whatIfKnobs) || (content.isStale && state.previewMode !== "live"),
    swapped: index + 1 === content.generation.request.first_tokens?.length,
  };
}

defineResult("panel", { handler: "explain_position", buildRequest, isThrottled: () => true });

/** Name the card and the position of the explained token, unless the card is the user's own. */
function renderSource() {
  const { card = "own", before = [], what_if = false, greedy } = state.panel.response?.request ?? {};
  const letter = createElement("b", { textContent: card, className: "letter" });
  const key = what_if && greedy ? "panel.position_greedy" : "panel.position";
  const children = [
    card === "branch" ? createText("b", { key: "preset.branch" }) : letter,
    createText("span", { key, values: { n: before.length + 1 } }),
    ...(what_if ? [createText("button", { key: "panel.restore" }, "link", { action: "clearWhatIf" })] : []),
    createText("button", { key: "page.close" }, "link", { action: "deselect" }),
  ];
  $("#panel-source").replaceChildren(...(card === "own" ? [] : children));
  $("#panel").dataset.of = card === "own" || card === "branch" ? card : "preset";
  $("#panel").classList.toggle("what-if", what_if);
  // On a narrow screen the panel has just opened as a bottom sheet, and must not cover its token.
  const isNewSheet = getComputedStyle($("#panel")).position === "fixed" && !what_if;
  if (isNewSheet) $$(".presets .selected")[0]?.scrollIntoView({ block: "nearest" });
}

/** The table's scroll offset and expanded gaps before its last render. */
const previous = { scrollTop: 0, expandedGaps: "" };

/** Scroll to the sampled token, or to the rows that were just expanded. */
function restoreScroll() {
  const { opened: gaps = [] } = state.panel.response?.request ?? {};
  const columnCount = $$("#stages thead th").length;
  $("#stage").dataset.table = columnCount > 8 ? "widest" : columnCount > 7 ? "wide" : "";
  for (const container of $$("#panel .scroll")) {
    if (gaps.length) container.scrollTop = previous.scrollTop;
    if (gaps.length && String(gaps) === previous.expandedGaps) return;
    for (const row of $$(gaps.length ? `[data-place="${gaps.at(-1)}"]` : ".drawn", container)) {
      scrollWithin(row, ".scroll");
      if (gaps.length && container.contains(document.activeElement)) $("button", row).focus();
    }
  }
  previous.expandedGaps = String(gaps);
}

watchPlayground(
  () => [state.panel.response],
  () => Object.assign(previous, { scrollTop: $$("#panel .scroll")[0]?.scrollTop ?? 0 }),
);
bindHtml("playground", "panel");
bindStatus("playground", "panel");
watchPlayground(() => {
  const { card, before, what_if, greedy } = state.panel.response?.request ?? {};
  return [card, before?.length, what_if, greedy];
}, renderSource);
watchPlayground(() => [state.panel.response], restoreScroll);

onAction("draw", () => updateState({ drawSeed: getRandomUint32() }));
onAction("openGap", (index) => {
  updateState({ expandedGaps: [...state.expandedGaps, Number(index)].slice(-DATA.mostOpened) });
});
onAction("closeGaps", () => updateState({ expandedGaps: [] }));
onAction("clearWhatIf", () => updateState({ whatIfKnobs: null }));
onAction("deselect", () => {
  $(`#card-${state.selection.card} .text`).focus({ preventScroll: true });
  updateState(buildSelection());
});

// A branch regenerates a completion with the same seed, and forces one token to `tokenId`.
onAction("branch", (tokenId) => {
  const request = state.panel.response?.request;
  if (!request || getStatus("panel") !== "done") return; // the table is stale
  const { card, before, seed } = request;
  const branch = {
    ...pickSharedParams(state.controls),
    ...pickKnobs(request),
    seed,
    runs: 1,
    first_tokens: [...before, Number(tokenId)],
    parent: { card, before },
  };
  updateState({ branches: [...state.branches, branch], ...buildSelection("branch", before) });
});
