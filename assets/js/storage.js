// Persisting the user's work in the browser, until "Start over".

import { DATA } from "./data.js";
import { onAction } from "./dom.js";
import { state, updateState, watchState } from "./store.js";

// THE STORED FORMAT. Browsers hold data from earlier releases under these keys and property names,
// so the strings in this block must not change. Each key has PREFIX, and each value is JSON.
const PREFIX = "minigpt.";
/**
 * In localStorage: each state `field` under `key`. `names` maps its properties to the stored ones.
 * @type {{ field: keyof State, key: string, names?: Record<string, string> }[]}
 */
const STORED_FIELDS = [
  { field: "recentPrompts", key: "typed" },
  { field: "conclusion", key: "conclusion" },
  { field: "continuation", key: "continuation" },
  { field: "quizAnswers", key: "quizRatings", names: { language: "language", ratings: "given" } },
  {
    field: "lessonStep",
    key: "step",
    names: { name: "name", setupLanguage: "setUpIn", showAnswer: "answer" },
  },
];
/** In localStorage: how often "Start over" has been confirmed. */
const RESET_COUNT_KEY = "resets";
/** In localStorage: the last query string. It names the models, as the same URL may later serve others. */
export const LAST_QUERY_KEY = `link ${Object.keys(DATA.models)}`;
/** @param {number} pageId In sessionStorage: the query string of one page load. */
export const getPageQueryKey = (pageId) => `${LAST_QUERY_KEY} ${pageId}`;
/** The properties of history.state. */
const HISTORY_NAMES = { tab: "tab", showScoring: "writing", resetCount: "resets", pageId: "visit" };
// End of the stored format.

/** @typedef {"localStorage" | "sessionStorage"} StorageArea */
/** @typedef {{ tab: string, showScoring: boolean, resetCount: number, pageId: number }} HistoryEntry */
/** @typedef {(value: any, names?: Record<string, string>) => any} Converter renames an object's properties */

/** @type {Converter} */
const toStored = (value, names) =>
  value && names ? Object.fromEntries(Object.keys(names).map((name) => [names[name], value[name]])) : value;
/** @type {Converter} */
const fromStored = (value, names) =>
  value && names ? Object.fromEntries(Object.keys(names).map((name) => [name, value[names[name]]])) : value;

/** @type {() => Partial<HistoryEntry>} */
export const readHistoryEntry = () => fromStored(history.state ?? {}, HISTORY_NAMES);
/** @type {(method: "pushState" | "replaceState", entry: HistoryEntry, url: string) => void} */
export const writeHistoryEntry = (method, entry, url) =>
  history[method](toStored(entry, HISTORY_NAMES), "", url);

/**
 * A browser may deny access to storage, or exceed its quota. The page works without it.
 * @type {(area: StorageArea, callback: (storage: Storage) => any) => any}
 */
function accessStorage(area, callback) {
  try {
    return callback(window[area]);
  } catch {
    return null;
  }
}

/** @type {(area: StorageArea, key: string) => any} */
export const readStorage = (area, key) =>
  accessStorage(area, (storage) => JSON.parse(storage.getItem(PREFIX + key) ?? "null"));

/** @type {(area: StorageArea, key: string, value: unknown) => void} */
export function writeStorage(area, key, value) {
  accessStorage(area, (storage) =>
    value === null ? storage.removeItem(PREFIX + key) : storage.setItem(PREFIX + key, JSON.stringify(value)),
  );
}

/** @param {StorageArea} area */
function clearStorage(area) {
  accessStorage(area, (storage) => {
    for (const key of Object.keys(storage)) if (key.startsWith(PREFIX)) storage.removeItem(key);
  });
}

/** @param {typeof STORED_FIELDS} fields */
function restoreFields(fields) {
  for (const { field, key, names } of fields)
    updateState({ [field]: fromStored(readStorage("localStorage", key), names) });
}

restoreFields(STORED_FIELDS);
if (!((state.quizAnswers?.language ?? "en") in DATA.catalogs)) updateState({ quizAnswers: null });
for (const { field, key, names } of STORED_FIELDS) {
  const saveField = () => writeStorage("localStorage", key, toStored(state[field], names));
  watchState(() => [state[field]], saveField);
}
// With the page open twice, one must not overwrite the other's work with an older copy.
const SHARED_FIELDS = STORED_FIELDS.filter(({ field }) => field !== "lessonStep");
addEventListener("storage", (event) =>
  restoreFields(SHARED_FIELDS.filter(({ key }) => event.key === PREFIX + key)),
);

const readResetCount = () => readStorage("localStorage", RESET_COUNT_KEY) ?? 0;
/** The reset count when this page was loaded. */
export const RESET_COUNT = readResetCount();

function reloadWithDefaults() {
  clearStorage("sessionStorage");
  location.replace(location.pathname);
}

// Neither another browser tab nor a page in the back/forward cache may keep what was cleared.
for (const type of ["storage", "pageshow"])
  addEventListener(type, () => readResetCount() > RESET_COUNT && reloadWithDefaults());

onAction("startOver", () => {
  const message = { key: "page.start_over_about" };
  updateState({ dialog: { title: "page.start_over", message, action: "clearStorage" } });
});
onAction("clearStorage", () => {
  clearStorage("localStorage");
  writeStorage("localStorage", RESET_COUNT_KEY, RESET_COUNT + 1);
  reloadWithDefaults();
});
