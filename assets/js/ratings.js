// The ratings table. The user's row and the presets' rows come from separate responses.

import { haveSameSharedParams } from "./completions.js";
import { $, createElement } from "./dom.js";
import { createText, setHtml } from "./i18n.js";
import { getStatus, isCurrent, needsRetry } from "./results.js";
import { bindClass } from "./status.js";
import { state, watchPlayground, watchValue } from "./store.js";

/** The generation whose model and prompt the table is for: the presets', unless only `own` finished. */
function getPrimaryGeneration() {
  const isOnlyOwnDone = needsRetry("presets") && isCurrent("own");
  return (!isOnlyOwnDone && state.presets.response) || state.own.response;
}

/** @param {"own" | "presets"} name */
function getRatedGeneration(name) {
  const [generation, primary] = [state[name].response, getPrimaryGeneration()];
  return generation && primary && haveSameSharedParams(generation.request, primary.request)
    ? generation
    : null;
}

/** @type {(name: "own" | "presets", tbody: HTMLElement) => void} */
function renderRows(name, tbody) {
  const generation = getRatedGeneration(name);
  if (generation) return setHtml(tbody, generation.ratings);
  const row = createElement("tr", { className: "unrated" });
  const header = createText("th", { key: name === "own" ? "preset.own" : "page.presets" });
  const cell = createText("td", { key: needsRetry(name) ? "ratings.unfinished" : "status.writing" });
  row.append(header, Object.assign(cell, { colSpan: 4 }));
  tbody.replaceChildren(row);
}

/** @type {(name: "own" | "presets", selector: string) => void} */
function bindRows(name, selector) {
  watchPlayground(
    () => [getRatedGeneration(name) ?? getStatus(name)],
    () => renderRows(name, $(selector)),
  );
  bindClass("playground", selector, "stale", () => Boolean(getRatedGeneration(name)) && !isCurrent(name));
}

bindRows("own", "#ratings-own");
bindRows("presets", "#ratings-body");
const getSource = () => getPrimaryGeneration()?.metadata.source ?? "";
watchValue("playground", getSource, (html) => setHtml($("#ratings-source"), html));
