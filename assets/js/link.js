// Share links, and the page's own URL. Each tab has its own history entry.

import { callServer, isOffline, waitForServer } from "./bridge.js";
import { getSeeds } from "./completions.js";
import { setControls } from "./controls.js";
import { $, getRandomUint32, onAction } from "./dom.js";
import { createNotice } from "./i18n.js";
import * as storage from "./storage.js";
import { state, updateState, watchState, watchView } from "./store.js";

const MAX_QUERY_LENGTH = 2000; // characters; proxies reject URLs of a few times that
// Each page load in a browser tab stores its own query string. The history holds only this id.
const PAGE_ID = storage.readHistoryEntry().pageId ?? getRandomUint32();

/** The query parameters that reproduce the screen. */
function buildQuery() {
  const { controls, language, tab, seedIndex, pinned, sweepKnob, showScoring } = state;
  /** @param {Knobs} knobs */
  const formatKnobs = (knobs) => Object.entries(knobs).map((pair) => pair.join("="));
  const values = {
    ...controls,
    weights_version: null,
    chat: controls.chat && null,
    ...(seedIndex && { show_seed: getSeeds()[seedIndex] }),
    ...Object.fromEntries(
      Object.entries(pinned).map(([preset, knobs]) => [preset, formatKnobs(knobs).join(",")]),
    ),
    ...(sweepKnob && { sweep: sweepKnob }),
    ...(showScoring && { write: true }),
    ...(tab !== "playground" && { tab }),
    lang: language,
  };
  const entries = Object.entries(values).filter(([, value]) => value !== null);
  return new URLSearchParams(entries.map(([name, value]) => [name, String(value)]));
}

/** A long prompt goes into the URL fragment, which the browser does not send. */
function buildShareLink() {
  const query = buildQuery();
  const isTooLong = String(query).length > MAX_QUERY_LENGTH;
  const fragment = isTooLong ? `#${new URLSearchParams({ prompt: state.controls.prompt })}` : "";
  if (isTooLong) query.delete("prompt");
  return `${location.origin}${location.pathname}?${query}${fragment}`;
}

const initial = { link: "" }; // the share link of the screen that the URL loaded

/** Whether the current history entry was created before the last "Start over". */
const predatesReset = () => (storage.readHistoryEntry().resetCount ?? Infinity) < storage.RESET_COUNT;

/**
 * A page cannot clear the browser's list of visited URLs, so the user's input never goes into the
 * address bar: once the screen differs from the one that was loaded, the parameters are dropped.
 */
function buildAddressBarUrl() {
  initial.link ||= buildShareLink();
  if (buildShareLink() === initial.link && !predatesReset()) return location.href;
  const theme = new URLSearchParams(location.search).get("__theme");
  return location.origin + location.pathname + (theme ? `?${new URLSearchParams({ __theme: theme })}` : "");
}

/** A reload, Back from another site, and a URL without parameters restore the stored screen. */
export function loadCurrentUrl() {
  const { pageId } = storage.readHistoryEntry();
  const pageQuery = pageId && storage.readStorage("sessionStorage", storage.getPageQueryKey(pageId));
  const urlQuery = `${location.search.slice(1)}&${location.hash.slice(1)}`;
  const hasNoParams = [...new URLSearchParams(urlQuery).keys()].every((name) => name.startsWith("__"));
  if (pageQuery || hasNoParams || predatesReset())
    return loadQuery(pageQuery || storage.readStorage("localStorage", storage.LAST_QUERY_KEY) || "");
  // A link overrides the controls, so the lesson step is no longer set up.
  const step = state.lessonStep;
  updateState({ lessonStep: step && { ...step, setupLanguage: null, showAnswer: false } });
  return loadQuery(urlQuery);
}

/** @param {string} query */
async function loadQuery(query) {
  const response = await callServer("parse_link", { query, browser_language: navigator.language });
  if (response.error) {
    updateState({ linkNotices: [response.error] });
    if (isOffline(response.error)) await waitForServer().then(() => loadQuery(query));
    else if (query) await loadQuery("").then(() => updateState({ linkNotices: [response.error] }));
    return;
  }
  const { controls, notices, language, seedIndex, pinned, sweepKnob } = response;
  initial.link = "";
  // A history entry that this page wrote overrides the query's tab and view.
  const entry = predatesReset() ? {} : storage.readHistoryEntry();
  const { tab = response.tab, showScoring = response.writing } = entry;
  setControls(controls, { isInitialized: true, language, seedIndex, pinned, sweepKnob, tab, showScoring });
  updateState({ linkNotices: notices });
}

function updateHistory() {
  if (!state.isInitialized) return;
  const { tab, showScoring } = state;
  const entry = { tab, showScoring, resetCount: storage.RESET_COUNT, pageId: PAGE_ID };
  const [previous, url] = [storage.readHistoryEntry(), buildAddressBarUrl()];
  if (previous.tab && (previous.tab !== tab || previous.showScoring !== showScoring))
    storage.writeHistoryEntry("pushState", entry, url);
  // Browsers rate-limit replaceState, so call it only if something changed.
  else if (previous.resetCount !== entry.resetCount || url !== location.href)
    storage.writeHistoryEntry("replaceState", entry, url);
}

function saveQuery() {
  if (!state.isInitialized) return;
  const query = buildQuery();
  storage.writeStorage("sessionStorage", storage.getPageQueryKey(PAGE_ID), String(query));
  for (const name of ["tab", "write"]) query.delete(name);
  storage.writeStorage("localStorage", storage.LAST_QUERY_KEY, String(query));
}

function selectLinkedFields() {
  const { isInitialized, controls, language, tab, seedIndex, pinned, sweepKnob, showScoring } = state;
  return [isInitialized, controls, language, tab, seedIndex, pinned, sweepKnob, showScoring];
}
watchState(selectLinkedFields, updateHistory);
watchState(selectLinkedFields, saveQuery);
watchState(
  () => [state.controls],
  () => state.linkNotices.length && updateState({ linkNotices: [] }),
);
watchView(
  "overlays",
  () => [state.linkNotices],
  () => $("#page-notices").replaceChildren(...state.linkNotices.map(createNotice)),
);

// Back and Forward change only the tab or the view. An entry without a tab is a newly pasted link.
addEventListener("popstate", () => {
  const { tab, showScoring } = storage.readHistoryEntry();
  if (!tab) return loadCurrentUrl();
  updateState({ tab, showScoring });
  updateHistory();
});

onAction("link", () => {
  updateState({ dialog: { title: "page.link", snippets: { "page.link_about": buildShareLink() } } });
});
