// Event handlers on a card: selecting a token, closing a branch, exporting the code.

import { callServer } from "./bridge.js";
import { getCard, getCardName } from "./cards.js";
import {
  buildSelection,
  getCardContent,
  getCharacterRange,
  getSelectedToken,
  pickSharedParams,
} from "./completions.js";
import { $, $$, onAction, onEvent } from "./dom.js";
import { isCurrent } from "./results.js";
import { state, updateState } from "./store.js";

/** @type {(card: string, index: number) => void} */
function selectToken(card, index) {
  const content = getCardContent(card);
  if (!content?.isSelectable) return;
  updateState(buildSelection(card, content.completion.ids.slice(0, Math.max(index, 0))));
}

onEvent("click", ".output > span", (span) => {
  const card = getCardName(span);
  const [content, index] = [getCardContent(card), $$(".output > span", getCard(card)).indexOf(span)];
  if (content) selectToken(card, getCharacterRange(content.completion, index)[0]);
});

// The probability table has a button for each token of a multi-token character.
onAction("part", (offset) => {
  const request = state.panel.response?.request;
  if (!request || !isCurrent("panel")) return;
  selectToken(request.card, request.before.length - (request.part ?? 0) + Number(offset));
});

onEvent("keydown", "[data-card] .text", (target, event) => {
  const [card, selected] = [getCardName(target), getSelectedToken()];
  const lastIndex = (getCardContent(card)?.completion.ids.length ?? 0) - 1;
  const index = selected?.card === card ? selected.index : -1;
  const nextIndex = { ArrowRight: index + 1, ArrowLeft: index - 1, Home: 0, End: lastIndex }[event.key];
  if (event.key === "Escape") updateState(buildSelection());
  else if (event.key === "Enter") $$("#panel button.token")[0]?.focus();
  else if (nextIndex !== undefined) selectToken(card, Math.min(nextIndex, lastIndex));
  else return;
  event.preventDefault();
});

onEvent("change", "#more-marks", () => updateState({ showMoreMarks: !state.showMoreMarks }));
onEvent("change", "#show-template", () => updateState({ showTemplate: !state.showTemplate }));

onAction("popBranch", () => {
  const { card, before } = state.branches.at(-1)?.parent ?? {};
  updateState({ branches: state.branches.slice(0, -1), ...buildSelection(card, before) });
  $(".text", getCard(state.selection.card)).focus();
});

onAction("code", async (card) => {
  const content = getCardContent(card);
  if (!content) return;
  const { generation, group, seed, completion, isFinished } = content;
  const written = isFinished ? null : Math.max(completion.ids.length, 1);
  const { first_tokens } = generation.request;
  const request = { ...pickSharedParams(generation.request), ...group.settings, seed, written, first_tokens };
  const response = await callServer("export_code", request);
  const body = response.error ? { message: response.error } : { snippets: response.texts };
  updateState({ dialog: { title: "card.reproduce", ...body } });
});
