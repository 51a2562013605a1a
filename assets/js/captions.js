// The text around the Playground's cards: the change summary, statuses, notices and seed buttons.

import { findChangedIndex } from "./cards.js";
import { buildSelection, getCardContent, getSeeds } from "./completions.js";
import { $, $$, markPressed, onAction, scrollWithin } from "./dom.js";
import { createNotice, createText, setHtml } from "./i18n.js";
import { getStatus, needsRetry } from "./results.js";
import { bindClass, bindStatus, getBlockingReason, renderStatus, resetLoadingDelay } from "./status.js";
import { state, updateState, watchPlayground, watchValue } from "./store.js";

/** How the last knob adjustment changed the user's completion. Before the first, a hint. */
function getChangeMessage() {
  const content = getCardContent("own");
  if (!content?.isSelectable || !state.previousTokenIds) return { key: "own.hint" };
  const index = findChangedIndex("own", content);
  if (index !== null) return { key: "own.changed", values: { n: index + 1 } };
  const awaitsRegeneration = content.completion.ids === state.previousTokenIds && content.isStale;
  if (!content.isFinished || awaitsRegeneration) return null;
  const { greedy, temperature } = content.group.settings;
  return { key: greedy || temperature === 0 ? "own.same_greedy" : "own.same" };
}

function renderChangeMessage() {
  const message = getChangeMessage();
  $("#change").replaceChildren(...(message ? [createText("span", message)] : []));
  for (const span of $$("#card-own .changed")) scrollWithin(span, ".text");
}

/** Once the preview is done, the pending request for its rating is not displayed. A failure is. */
function getOwnStatus() {
  const name = state.previewMode && !needsRetry("own") ? "preview" : "own";
  return /** @type {const} */ ([getStatus(name), state[name].error]);
}

/** The status of the least finished generation. Tests and scripts read it from #stage. */
function getOverallStatus() {
  /** @type {string[]} */
  const statuses = [getStatus("own"), getStatus("presets"), state.branches.length ? getStatus("branch") : ""];
  return ["running", "waiting", "failed", "stopped"].find((status) => statuses.includes(status)) ?? "done";
}

function getNotices() {
  const content = getCardContent("own");
  return content?.isSelectable ? content.generation.metadata.notices : [];
}

const getPresetsSource = () => getCardContent("A")?.generation.metadata.source ?? "";

function renderSeedButtons() {
  const buttons = getSeeds().map((n, value) =>
    createText("button", { key: "card.seed", values: { n } }, "", { action: "seed", value }),
  );
  $("#seeds").replaceChildren(...buttons);
}

watchPlayground(() => [JSON.stringify(getChangeMessage())], renderChangeMessage);
watchPlayground(
  () => [...getOwnStatus(), getBlockingReason(true)],
  () => renderStatus($("#own-status"), "own", ...getOwnStatus()),
);
watchPlayground(
  () => [state.preview.response],
  () => resetLoadingDelay($("#own-status")),
);
bindStatus("playground", "presets");
bindStatus("playground", "branch");
watchValue("playground", getOverallStatus, (status) => $("#stage").setAttribute("data-state", status));
watchPlayground(
  () => [JSON.stringify(getNotices())],
  () => $("#notices").replaceChildren(...getNotices().map(createNotice)),
);
watchValue("playground", getPresetsSource, (html) => setHtml($("#presets-source"), html));
bindClass("playground", "#presets-source", "stale", () => getCardContent("A")?.isStale ?? true);
watchPlayground(() => [state.controls.seed], renderSeedButtons);
watchPlayground(
  () => [state.controls.seed, state.seedIndex],
  () => markPressed("seed", state.seedIndex),
);

onAction("seed", (i) => updateState({ seedIndex: Number(i), previousTokenIds: null, ...buildSelection() }));
