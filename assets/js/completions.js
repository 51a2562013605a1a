// Which completions the Playground requests, and which of them each card displays.

import { DATA, pickKnobs } from "./data.js";
import { clearResult, defineResult, getStatus, isCurrent, isDeepEqual, isPending } from "./results.js";
import { state, updateState, watchState } from "./store.js";

/** @type {(values: ModelInput) => ModelInput} */
export function pickModelInput({ model, weights_version, prompt, chat }) {
  return { model, weights_version, prompt, chat };
}

/**
 * These determine the prompt's token ids: a long prompt is truncated to leave space for the new tokens.
 * @param {SharedParams} values
 */
export function pickPromptParams(values) {
  return { ...pickModelInput(values), max_new_tokens: values.max_new_tokens };
}

/** @type {(values: SharedParams) => SharedParams} */
export const pickSharedParams = (values) => ({ ...pickPromptParams(values), seed: values.seed });

/** @type {(a: SharedParams, b: SharedParams) => boolean} */
export const haveSameSharedParams = (a, b) => isDeepEqual(pickSharedParams(a), pickSharedParams(b));

/** Consecutive seeds wrap around as in `create_seeds` in settings.py. */
export const getSeeds = () =>
  Array.from({ length: DATA.seeds }, (_, i) => (state.controls.seed + i) % 2 ** 32);

/** Whether the controls and the weights have stopped changing, so that generating is worthwhile. */
export const isIdle = () =>
  !(state.isDebouncing || state.isComposing || state.isDragging || state.isTraining);

/** @type {Completion} */
const EMPTY = { ids: [], pieces: [], percents: [], labels: {}, continuationIndices: [], metrics: null };

/** @type {(generation: Generation, chunk: Partial<Generation> & { deltas?: Delta[] }) => Generation} */
function mergeChunk(generation, { deltas = [], ...fields }) {
  const completions = fields.metadata ? Array(fields.metadata.size).fill(EMPTY) : [...generation.completions];
  for (const [sequenceIndex, ids, pieces, percents, labels, continuationIndices, metrics] of deltas) {
    const previous = completions[sequenceIndex];
    completions[sequenceIndex] = {
      ids: previous.ids.concat(ids),
      pieces: previous.pieces.concat(pieces),
      percents: previous.percents.concat(percents),
      labels,
      continuationIndices,
      metrics,
    };
  }
  return { ...generation, ...fields, completions };
}

const GENERATION_SPEC = { handler: "stream_completions", mergeChunk };
const isLive = () => state.previewMode === "live";
const buildOwnRequest = () => ({ ...pickSharedParams(state.controls), ...pickKnobs(state.controls) });
const getHints = () => ({ foreground_seed_index: state.seedIndex });

// Requests are sent in this order, so the user's own completion comes first.
defineResult("own", {
  ...GENERATION_SPEC,
  getHints,
  buildRequest: buildOwnRequest,
  isReady: () => isIdle() && !(state.previewMode && isPending("preview")),
});
defineResult("presets", {
  ...GENERATION_SPEC,
  getHints,
  buildRequest: () => ({ ...pickSharedParams(state.controls), presets: true, pinned: state.pinned }),
  isReady: isIdle,
});
defineResult("branch", { ...GENERATION_SPEC, buildRequest: () => state.branches.at(-1) ?? null });

// A knob first regenerates only the displayed seed. Then `own` adds the other seeds, for the rating.
defineResult("preview", {
  ...GENERATION_SPEC,
  buildRequest: () =>
    state.previewMode && { ...buildOwnRequest(), seed: getSeeds()[state.seedIndex], runs: 1 },
  isReady: () => isLive() || isIdle(),
  isThrottled: isLive,
});
watchState(
  () => [getStatus("own") === "done", state.previewMode],
  () => getStatus("own") === "done" && updateState({ previewMode: null }),
);
watchState(
  () => [state.previewMode],
  () => state.previewMode || clearResult("preview"),
);
watchState(
  () => [state.branches.length],
  () => state.branches.length || clearResult("branch"),
);

/**
 * A live preview is not streamed but replaced when it is complete, so that it does not flicker.
 * @param {GenerationName} name
 */
function getLatestGeneration(name) {
  const { partial, response } = state[name];
  return name === "preview" && isLive() ? response : (partial ?? response);
}

/**
 * The result that a card takes its completion from.
 * @type {(card: string) => GenerationName}
 */
export function getResultName(card) {
  if (card === "own") return state.previewMode && getLatestGeneration("preview") ? "preview" : "own";
  return card === "branch" ? "branch" : "presets";
}

/**
 * What a card displays now, or null if it has no completion yet.
 * @param {string} card
 */
export function getCardContent(card) {
  const name = getResultName(card);
  const generation = getLatestGeneration(name);
  if (!generation) return null;
  const { seeds, groups } = generation.metadata;
  const seedIndex = Math.min(state.seedIndex, seeds.length - 1);
  const group = groups[name === "presets" ? card : "own"];
  const sequenceIndex = group.rows[seedIndex];
  const completion = generation.completions[sequenceIndex];
  const isStale = !isCurrent(name, generation);
  // The user's own completion can still be explained while only its knobs are out of date.
  const hasStaleKnobsOnly = name === "own" && haveSameSharedParams(generation.request, state.controls);
  const isSelectable = !isStale || name === "preview" || hasStaleKnobsOnly;
  const isFinished = Boolean(completion.metrics);
  const isStreaming = !isFinished && !isStale && getStatus(name) === "running";
  const flags = { isStale, isSelectable, isFinished, isStreaming };
  return { generation, group, sequenceIndex, seed: seeds[seedIndex], completion, ...flags };
}

/**
 * The first index at which `a` and `b` differ, or null if one is a prefix of the other.
 * @type {(a: number[], b: number[]) => number | null}
 */
export function findFirstDifference(a, b) {
  const index = a.findIndex((id, i) => i < b.length && id !== b[i]);
  return index < 0 ? null : index;
}

/**
 * The range of tokens that encode one character together with the token at `index`.
 * @type {(completion: Completion, index: number) => [start: number, end: number]}
 */
export function getCharacterRange({ continuationIndices }, index) {
  let [start, end] = [index, index + 1];
  while (continuationIndices.includes(start)) start--;
  while (continuationIndices.includes(end)) end++;
  return [start, end];
}

/**
 * If the tokens before the selected one have changed, this is the first changed token instead.
 * Null until the completion has reached that index.
 */
export function getSelectedToken() {
  const { card, before } = state.selection;
  const content = getCardContent(card);
  if (!content?.isSelectable) return null;
  const { ids } = content.completion;
  const target = findFirstDifference(before, ids) ?? before.length;
  const index = content.isStreaming ? target : Math.min(target, ids.length - 1);
  return index in ids ? { card, index, content } : null;
}

/**
 * The state changes that select the token after the ids `before` on `card`.
 * @type {(card?: string, before?: number[]) => Partial<State>}
 */
export function buildSelection(card = "own", before = []) {
  return { selection: { card, before }, whatIfKnobs: null, expandedGaps: [], drawSeed: null };
}

/**
 * The state changes that discard everything that refers to the previous completions.
 * @returns {Partial<State>}
 */
export function buildPlaygroundReset() {
  return { seedIndex: 0, branches: [], previousTokenIds: null, previewMode: null, ...buildSelection() };
}
