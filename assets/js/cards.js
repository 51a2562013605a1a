// Rendering the Playground's completions and their highlights.

import {
  findFirstDifference,
  getCardContent,
  getCharacterRange,
  getResultName,
  getSelectedToken,
} from "./completions.js";
import { DATA } from "./data.js";
import { $, $$, createElement, scrollWithin } from "./dom.js";
import { createText, setHtml } from "./i18n.js";
import { bindClass, resetLoadingDelay } from "./status.js";
import { state, watchPlayground, watchValue } from "./store.js";

/** @typedef {NonNullable<ReturnType<typeof getCardContent>>} CardContent */

/** @type {WeakMap<HTMLElement, CardContent>} What each card's elements were last rendered from. */
const renderedContent = new WeakMap();

/** @param {string} name */
export const getCard = (name) => $(`#card-${name}`);
/** @param {HTMLElement} element a card, or an element inside one */
export const getCardName = (element) => element.closest("[data-card]")?.getAttribute("data-card") ?? "";

/** @type {(piece: string, percent: number) => HTMLElement} */
function createTokenSpan(piece, percent) {
  const className = `tint-${[40, 12, 3].filter((threshold) => percent < threshold).length}`;
  const breaks = piece.replace(/[^\n]/g, "").replaceAll("\n", "↵");
  return createElement("span", { textContent: piece, className }, breaks ? { breaks } : {});
}

/**
 * A token that decodes to no character displays its label instead of U+FFFD.
 * @type {(output: HTMLElement, completion: Completion) => void}
 */
function renderTokenLabels(output, { pieces, labels }) {
  for (const [key, label] of Object.entries(labels)) {
    const index = Number(key);
    output.children[index].setAttribute("data-sign", label);
    for (const i of [index, index + 1])
      output.children[i]?.replaceChildren(pieces[i].replaceAll("\ufffd", ""));
  }
}

/** @type {(card: HTMLElement, content: CardContent) => void} */
function resetCard(card, { generation: { request, metadata }, group, seed, isStale }) {
  $(".output", card).replaceChildren();
  $("footer", card).replaceChildren();
  if (isStale) resetLoadingDelay(card); // forces a layout, and only a stale card has a delay
  card.classList.toggle("long-tokens", !DATA.models[request.model].letters);
  if (getResultName(getCardName(card)) === "presets") {
    card.classList.toggle("pinned", getCardName(card) in (request.pinned ?? {}));
    return setHtml($(".settings", card), group.caption);
  }
  $(".read", card).replaceChildren(
    ...metadata.prompt.map(([textContent, className]) => createElement("span", { textContent, className })),
  );
  const [caption, { model }] = [$(".caption", card), request];
  setHtml(caption, group.caption);
  caption.prepend(createElement("b", { textContent: model.split("/").at(-1), title: model }), " · ");
  // A branch keeps its seed when another seed is displayed.
  if (request.first_tokens)
    caption.append(" · ", createText("span", { key: "card.seed", values: { n: seed } }));
}

/** @type {(output: HTMLElement, className: string, index: number | null) => void} */
function moveHighlight(output, className, index) {
  const [previous, span] = [output.querySelector(`.${className}`), output.children[index ?? -1]];
  if (previous === span) return;
  previous?.classList.remove(className);
  span?.classList.add(className);
}

/**
 * The index of the first token that a knob or a branch changed on this card.
 * @type {(name: string, content: CardContent) => number | null}
 */
export function findChangedIndex(name, { generation, completion }) {
  if (name === "branch") return (generation.request.first_tokens?.length ?? 0) - 1;
  if (name !== "own" || !state.previousTokenIds) return null;
  return findFirstDifference(state.previousTokenIds, completion.ids);
}

/**
 * Update a card incrementally: append only the tokens that it lacks.
 * @param {HTMLElement} card
 * @param {ReturnType<typeof getSelectedToken>} selected
 * @param {CardContent | null} greedy
 */
function renderCard(card, selected, greedy) {
  const name = getCardName(card);
  const content = getCardContent(name);
  card.classList.toggle("stale", content?.isStale ?? true);
  const output = $(".output", card);
  if (!content) {
    renderedContent.delete(card);
    return output.replaceChildren();
  }

  const { generation, sequenceIndex, completion } = content;
  const { ids, pieces, percents, metrics } = completion;
  const previous = renderedContent.get(card);
  const isSameSequence =
    previous?.generation.metadata === generation.metadata && previous.sequenceIndex === sequenceIndex;
  if (!isSameSequence) resetCard(card, content);
  const start = output.children.length;
  output.append(...pieces.slice(start).map((piece, i) => createTokenSpan(piece, percents[start + i])));
  renderTokenLabels(output, completion);

  if (metrics && !(isSameSequence && previous.isFinished)) {
    for (const [i, classes] of metrics.marks.entries())
      if (classes) output.children[i].className += ` ${classes}`;
    setHtml($("footer", card), metrics.scores);
  }
  renderedContent.set(card, content);

  card.querySelector(".cut-off")?.remove();
  if (!content.isFinished && !content.isStreaming)
    output.after(createText("span", { key: "card.cut_off" }, "cut-off"));
  const isComparable = greedy && !greedy.isStale && !content.isStale;
  moveHighlight(output, "fork", isComparable ? findFirstDifference(ids, greedy.completion.ids) : null);
  moveHighlight(output, "changed", findChangedIndex(name, content));
  const index = selected?.card === name ? selected.index : null;
  moveHighlight(output, "selected", index);
  // The last token of a multi-token character holds the character.
  moveHighlight(output, "whole", index === null ? null : getCharacterRange(completion, index)[1] - 1);
}

function renderCards() {
  getCard("branch").hidden = !state.branches.length;
  const [selected, greedy] = [getSelectedToken(), state.pinned.A ? null : getCardContent("A")];
  for (const card of $$("[data-card]")) renderCard(card, selected, greedy);
}

/** @param {HTMLElement} container */
function scrollToSelection(container) {
  for (const span of $$(".output .selected", container)) scrollWithin(span, ".text");
}

/**
 * Use the largest font size at which no completion in `container` overflows.
 * @param {HTMLElement} container
 */
function fitFontSize(container) {
  const cards = $$("[data-card]", container);
  if (cards.some((card) => getCardContent(getCardName(card))?.isStreaming) || !container.offsetParent) return;
  const previousSize = container.dataset.size;
  for (const size of ["roomy", "dense", "densest"]) {
    container.dataset.size = size;
    if ($$(".text", container).every((text) => text.scrollHeight <= text.clientHeight)) break;
  }
  if (container.dataset.size !== previousSize) scrollToSelection(container);
}

/** @type {(...cards: string[]) => unknown[]} Each value changes when that card's completion finishes. */
const getMetrics = (...cards) => cards.map((card) => getCardContent(card)?.completion.metrics);
const hasChatTemplate = () =>
  getCardContent("own")?.generation.metadata.prompt.some(([, classes]) => classes.includes("template"));

watchPlayground(
  () => [
    ...[state.own, state.preview, state.previewMode, state.presets, state.branch, state.branches],
    ...[state.pinned, state.controls, state.seedIndex, state.selection, state.previousTokenIds],
  ],
  renderCards,
);
watchPlayground(
  () => {
    const selected = getSelectedToken();
    return [selected?.card, selected?.index, selected?.content.generation.request.prompt];
  },
  () => requestAnimationFrame(() => scrollToSelection($("#stage"))), // after the notices are laid out
);
watchPlayground(
  () => [state.branches.at(-1)],
  () => state.branches.length && getCard("branch").scrollIntoView({ block: "nearest" }),
);
bindClass("playground", "#stage", "more-marks", () => state.showMoreMarks);
bindClass("playground", "#stage", "show-template", () => state.showTemplate);
watchValue("playground", hasChatTemplate, (show) => $("#template-switch").toggleAttribute("hidden", !show));
watchPlayground(
  () => [...getMetrics(..."ABCDEF"), state.showMoreMarks],
  () => fitFontSize($(".presets")),
);
watchPlayground(
  () => [...getMetrics("own", "branch"), state.isAdjustingKnob, state.showMoreMarks, state.showTemplate],
  () => state.isAdjustingKnob || fitFontSize($("#yours")),
);
watchPlayground(
  () => [],
  () => {
    const fitAll = () => $$(".presets, #yours").forEach(fitFontSize);
    new ResizeObserver(() => requestAnimationFrame(fitAll)).observe($(".presets"));
  },
);
