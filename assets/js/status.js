// Status lines for pending, stopped and failed results, and dimming of stale responses.

import { $, onAction } from "./dom.js";
import { createText, setHtml } from "./i18n.js";
import { getStatus, isCurrent, resendRequest, stopRequest } from "./results.js";
import { state, watchValue, watchView } from "./store.js";

/** @type {ResultName[]} Stop and retry apply to all of these at once. */
export const GENERATION_NAMES = ["preview", "own", "presets", "branch"];

/**
 * Restart the CSS animations that delay a loading indicator (see "Loading delay" in 1-page.css).
 * @param {HTMLElement} element
 */
export function resetLoadingDelay(element) {
  for (const animation of element.getAnimations()) animation.currentTime = 0;
}

/**
 * Why a request is not being sent, as the last part of a status key in the catalog.
 * @param {boolean} isGeneration
 */
export function getBlockingReason(isGeneration) {
  if (state.isComposing) return "composing";
  if (state.isTraining) return "training";
  return isGeneration && state.isDragging ? "on_release" : null;
}

/**
 * Fill in `line`, an instance of the `status_line` macro in macros.html.
 * @type {(line: HTMLElement, name: ResultName, status: Status, error: Message | null) => void}
 */
export function renderStatus(line, name, status, error) {
  const isBusy = status === "waiting" || status === "running";
  const isGeneration = GENERATION_NAMES.includes(name) || name === "sweep";
  const reason = status === "waiting" && getBlockingReason(isGeneration);
  const message = isBusy
    ? { key: `status.${reason || (isGeneration ? "writing" : "loading")}` }
    : { done: null, stopped: { key: "status.stopped" }, failed: error }[status];

  line.dataset.state = isBusy ? "busy" : status;
  $("span", line).ariaLive = isBusy ? "off" : "polite";
  $("span", line).replaceChildren(...(message ? [createText("span", message)] : []));
  const button = $("button", line);
  button.hidden = status === "done" || (isBusy && !isGeneration);
  Object.assign(button.dataset, { action: isBusy ? "stop" : "retry", value: name });
  button.replaceChildren(createText("span", { key: isBusy ? "status.stop" : "status.retry" }));
}

/**
 * Keep `className` on the element that matches `selector` for as long as `predicate` holds.
 * @type {(view: string, selector: string, className: string, predicate: () => boolean) => void}
 */
export function bindClass(view, selector, className, predicate) {
  watchValue(view, predicate, (isOn) => $(selector).classList.toggle(className, isOn));
}

/**
 * Render a result's HTML response into `selector`. An error never replaces the last response.
 * @type {(view: string, name: HtmlName, selector?: string, getResponse?: () => HtmlResponse | null) => void}
 */
export function bindHtml(view, name, selector = `#${name}-body`, getResponse = () => state[name].response) {
  function render() {
    setHtml($(selector), getResponse()?.html ?? "");
    for (const element of [$(selector), $(`#${name}-status`)]) resetLoadingDelay(element);
  }
  watchView(view, () => [getResponse()], render);
  bindClass(view, selector, "stale", () => !isCurrent(name, getResponse()));
}

/** @type {(view: string, name: ResultName) => void} */
export function bindStatus(view, name) {
  const render = () => renderStatus($(`#${name}-status`), name, getStatus(name), state[name].error);
  watchView(view, () => [getStatus(name), state[name].error, getBlockingReason(true)], render);
}

/** @param {string} value a status button's data-value */
function getAffectedResults(value) {
  const name = /** @type {ResultName} */ (value);
  return GENERATION_NAMES.includes(name) ? GENERATION_NAMES : [name];
}

// One button both stops and retries, so ignore the second click of a double click.
onAction("stop", (value, _, { detail }) => detail < 2 && getAffectedResults(value).forEach(stopRequest));
onAction("retry", (value, _, { detail }) => {
  const unfinished = getAffectedResults(value).filter((name) => getStatus(name) !== "done");
  if (detail < 2) unfinished.forEach(resendRequest);
});
