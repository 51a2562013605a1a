// The worksheet at the end of the lesson: the Playground's completions, a conclusion, and the downloads.

import { callServer } from "./bridge.js";
import { $, createElement, onAction, onEvent } from "./dom.js";
import { createNotice, translateMessage } from "./i18n.js";
import { defineResult, getStatus, isCurrent, needsRetry } from "./results.js";
import { bindHtml, renderStatus } from "./status.js";
import { isTabVisible, state, updateState, watchState, watchView } from "./store.js";

const UNFINISHED_ERROR = { key: "worksheet.no_run" };

/** @type {() => HTMLTextAreaElement} */
const getTextarea = () => $("#conclusion");
const getConclusion = () => state.conclusion ?? translateMessage("worksheet.start");

/** Null unless all the Playground's completions are current and finished. */
function buildRequest() {
  const [presets, own] = [state.presets.response, state.own.response];
  if (!isTabVisible("lesson") || !presets || !own || !isCurrent("presets") || !isCurrent("own")) return null;
  const records = [...presets.records, ...own.records];
  return { ...own.request, pinned: state.pinned, records, language: state.language };
}

/** @returns {[Status, Message | null]} */
function getWorksheetStatus() {
  const isUnfinished = (needsRetry("own") || needsRetry("presets")) && !buildRequest();
  return isUnfinished ? ["failed", UNFINISHED_ERROR] : [getStatus("worksheet"), state.worksheet.error];
}

function renderWorksheetStatus() {
  const [status, error] = getWorksheetStatus();
  renderStatus($("#worksheet-status"), error === UNFINISHED_ERROR ? "presets" : "worksheet", status, error);
}

function renderConclusion() {
  if (getTextarea().value !== getConclusion()) getTextarea().value = getConclusion();
  $("#printed-conclusion").textContent = getConclusion();
}

function renderDownloadError() {
  $("#download-notice").replaceChildren(...(state.downloadError ? [createNotice(state.downloadError)] : []));
}

defineResult("worksheet", { handler: "render_worksheet", buildRequest });
bindHtml("lesson", "worksheet");
watchView("lesson", getWorksheetStatus, renderWorksheetStatus);
watchView("lesson", () => [getConclusion()], renderConclusion);
watchView("lesson", () => [state.downloadError], renderDownloadError);
watchState(
  () => [state.conclusion, state.worksheet, state.tab],
  () => updateState({ downloadError: null }),
);

onEvent("input", "#conclusion", () => updateState({ conclusion: getTextarea().value }));

onAction("download", async (format) => {
  const request = buildRequest();
  if (!request) return updateState({ downloadError: UNFINISHED_ERROR });
  const conclusion = getConclusion().toWellFormed();
  const response = await callServer("export_worksheet", { ...request, conclusion, format });
  updateState({ downloadError: response.error ?? null });
  if (response.error) return;
  const type = format === "csv" ? "text/csv" : "text/markdown";
  const href = URL.createObjectURL(new Blob([response.content], { type: `${type};charset=utf-8` }));
  createElement("a", { href, download: `minigpt-worksheet.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
});
