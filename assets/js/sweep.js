// The Sweep tab.

import { pickSharedParams } from "./completions.js";
import { pickKnobs } from "./data.js";
import { $, $$, markPressed, onAction, onEvent } from "./dom.js";
import { createText, setHtml } from "./i18n.js";
import { defineResult, getStatus, isCurrent, resendRequest } from "./results.js";
import { bindHtml, bindStatus } from "./status.js";
import { isTabVisible, state, updateState, watchView } from "./store.js";

defineResult("sweep", {
  handler: "run_sweep",
  buildRequest() {
    const { controls, sweepKnob: knob } = state;
    return { ...pickSharedParams(controls), ...(knob && { ...pickKnobs(controls), knob, [knob]: null }) };
  },
  isReady: () => isTabVisible("sweep") && !state.isTraining,
});

function renderHeader() {
  const [knob, suffix] = [state.sweepKnob, state.sweepKnob ? "_knob" : ""];
  const values = { knob: { key: `knob.${knob}.label` } };
  Object.assign($("#sweep-knob"), { value: knob });
  for (const name of ["title", "intro"])
    $(`#sweep-${name}`).replaceChildren(createText("span", { key: `sweep.${name}${suffix}`, values }));
}

function renderProgress() {
  const { partial } = state.sweep;
  const value = isCurrent("sweep", partial) ? partial?.progress : 0;
  Object.assign($("#sweep-progress"), { hidden: getStatus("sweep") !== "running", value });
}

/** A sweep that was reduced to fit the cost limit may lack `sweepValue`, but has the last value. */
function renderSamples() {
  const templates = $$("template[data-at]");
  const template = templates.find(({ dataset }) => dataset.at === state.sweepValue) ?? templates.at(-1);
  if (!template) return;
  markPressed("samples", template.dataset.at);
  setHtml($("#samples"), template.innerHTML);
}

/** A point's values, just above the position of the tap or click. */
function renderTooltip() {
  for (const tooltip of $$(".readout")) tooltip.hidden = true;
  if (!state.sweepTooltip) return;
  const { metric, x, y } = state.sweepTooltip;
  for (const tooltip of $$(`[data-measure=${metric}] .readout[data-at="${state.sweepValue}"]`)) {
    tooltip.hidden = false;
    tooltip.style.cssText = `--x: ${x}px; --y: ${y}px`;
  }
}

watchView("sweep", () => [state.sweepKnob], renderHeader);
bindHtml("sweep", "sweep");
bindStatus("sweep", "sweep");
watchView("sweep", () => [getStatus("sweep"), state.sweep.partial], renderProgress);
watchView("sweep", () => [state.sweep.response, state.sweepValue], renderSamples);
watchView("sweep", () => [state.sweep.response, state.sweepValue, state.sweepTooltip], renderTooltip);

onEvent("change", "#sweep-knob", (select) =>
  updateState({ sweepKnob: /** @type {HTMLSelectElement} */ (select).value, sweepTooltip: null }),
);
onAction("sweep", () => {
  updateState({ isTraining: false });
  resendRequest("sweep");
});
onEvent("click", "#sweep", (_, { target, clientX, clientY }) => {
  const point = /** @type {Element} */ (target).closest("[data-action=samples]");
  const chart = point?.closest("svg")?.closest("figure");
  const { left = 0, top = 0 } = chart?.getBoundingClientRect() ?? {};
  updateState({
    sweepValue: point?.getAttribute("data-value") ?? state.sweepValue,
    sweepTooltip: chart ? { metric: chart.dataset.measure ?? "", x: clientX - left, y: clientY - top } : null,
  });
  if (point?.closest("#closest")) $("#samples").scrollIntoView({ block: "nearest" });
});
