// All of the page's state. Event handlers call `updateState`; views subscribe with `watchState`.

/** @type {Result<never>} */
export const EMPTY_RESULT = { request: null, status: "waiting", error: null, partial: null, response: null };

/**
 * Other modules can read this but not assign to it. types.d.ts explains the fields.
 * @type {Readonly<State>}
 */
export let state = Object.freeze({
  mountCounts: {},
  isGradioConnected: false,
  isInitialized: false,
  language: "en",
  tab: "playground",
  linkNotices: [],
  dialog: null,

  controls: { model: "", weights_version: 0, prompt: "", chat: true, seed: 0, max_new_tokens: 0 },
  showMoreControls: false,
  isDebouncing: false,
  isDragging: false,
  isComposing: false,
  isTraining: false,
  isAdjustingKnob: false,

  presets: EMPTY_RESULT,
  pinned: {},
  own: EMPTY_RESULT,
  preview: EMPTY_RESULT,
  previewMode: null,
  previousTokenIds: null,
  branch: EMPTY_RESULT,
  branches: [],
  seedIndex: 0,
  showMoreMarks: false,
  showTemplate: false,

  panel: EMPTY_RESULT,
  selection: { card: "own", before: [] },
  whatIfKnobs: null,
  expandedGaps: [],
  drawSeed: null,

  showScoring: false,
  baselines: EMPTY_RESULT,
  scores: EMPTY_RESULT,

  sweep: EMPTY_RESULT,
  sweepKnob: "",
  sweepValue: "1.5",
  sweepTooltip: null,
  inside: EMPTY_RESULT,
  insideSelection: null,
  ablation: EMPTY_RESULT,
  variant: "no_residual",
  quiz: EMPTY_RESULT,
  worksheet: EMPTY_RESULT,
  downloadError: null,

  recentPrompts: null,
  lessonStep: null,
  quizAnswers: null,
  conclusion: null,
  continuation: null,
});

/** @type {(() => void)[]} */
const watchers = [];

/**
 * Replace some fields. Pass new objects and arrays: watchers compare by identity.
 * @param {Partial<State>} changes
 */
export function updateState(changes) {
  state = Object.freeze({ ...state, ...changes });
  for (const watcher of watchers) watcher();
}

/**
 * Call `onChange` after each update that changes one of the values that `select` returns.
 * @type {(select: () => unknown[], onChange: () => void) => void}
 */
export function watchState(select, onChange) {
  let previous = select();
  watchers.push(() => {
    const values = select();
    if (values.every((value, i) => Object.is(value, previous[i]))) return;
    previous = values;
    onChange();
  });
}

/**
 * `watchState` for one of templates/views: `render` runs when `view` is mounted, and never before.
 * @type {(view: string, select: () => unknown[], render: () => void) => void}
 */
export function watchView(view, select, render) {
  watchState(
    () => [state.mountCounts[view], ...select()],
    () => state.mountCounts[view] && render(),
  );
}

/** @type {<T>(view: string, getValue: () => T, render: (value: T) => void) => void} */
export function watchValue(view, getValue, render) {
  const renderValue = () => render(getValue());
  watchView(view, () => [getValue()], renderValue);
}

/** @type {(select: () => unknown[], render: () => void) => void} */
export const watchPlayground = (select, render) => watchView("playground", select, render);

/** @param {string} tab */
export const isTabVisible = (tab) => state.isInitialized && state.tab === tab && tab in state.mountCounts;
