// Every value that the server computes for the screen is a result, and is kept up to date here.
//
// A result derives its current request from the state, and each response stores the request that
// produced it. Comparing the two tells a current response from a stale one, and an error lasts only
// as long as the request that caused it is current.

import { callServer, isOffline, waitForServer } from "./bridge.js";
import { EMPTY_RESULT, state, updateState, watchState } from "./store.js";

/**
 * @typedef {object} ResultSpec
 * @property {string} handler its name in ui/page.py
 * @property {() => object | null} buildRequest returns null while there is nothing to request
 * @property {() => object} [getHints] extra request fields that affect scheduling, not the response
 * @property {() => boolean} [isReady] whether the request may be sent now
 * @property {() => boolean} [isThrottled] whether a running request finishes before the next is sent,
 *   instead of being aborted, so that responses arrive during a drag
 * @property {(response: any, chunk: any) => object} [mergeChunk] adds a chunk to the response so far
 */

/** @type {Map<ResultName, ResultSpec & { controller?: AbortController }>} */
const specs = new Map();

/** @type {(a: unknown, b: unknown) => boolean} */
export const isDeepEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);
/** @param {ResultName} name */
const getCurrentRequest = (name) => specs.get(name)?.buildRequest() ?? null;
/** @type {(name: ResultName, changes: Partial<Result<any>>) => void} */
const updateResult = (name, changes) => updateState({ [name]: { ...state[name], ...changes } });
/** @param {ResultName} name */
const abortRequest = (name) => specs.get(name)?.controller?.abort();

/**
 * Whether `response`, by default the last complete one, belongs to the current request.
 * @type {(name: ResultName, response?: { request: object } | null) => boolean}
 */
export const isCurrent = (name, response = state[name].response) =>
  Boolean(response) && isDeepEqual(response?.request, getCurrentRequest(name));

/**
 * The status of the current request.
 * @type {(name: ResultName) => Status}
 */
export function getStatus(name) {
  const { request, status } = state[name];
  return request && isDeepEqual(request, getCurrentRequest(name)) ? status : "waiting";
}

/** @param {ResultName} name */
export const isPending = (name) => ["waiting", "running"].includes(getStatus(name));
/** @param {ResultName} name */
export const needsRetry = (name) => ["stopped", "failed"].includes(getStatus(name));

/** @type {(name: ResultName, request: object) => Promise<void>} */
async function sendRequest(name, request) {
  const spec = specs.get(name);
  if (!spec) return;
  const { handler, mergeChunk = (response, chunk) => ({ ...response, ...chunk }) } = spec;
  abortRequest(name);
  spec.controller = new AbortController();
  const { signal } = spec.controller;

  /** @type {object} */
  let partial = { request };
  /** @param {object} chunk */
  function onChunk(chunk) {
    partial = mergeChunk(partial, chunk);
    if (!signal.aborted) updateResult(name, { partial });
  }
  // Send before updating the state: the update lets the next result send its request.
  const promise = callServer(handler, { ...request, ...spec.getHints?.() }, { signal, onChunk });
  updateResult(name, { request, status: "running", error: null });
  const finalChunk = await promise;
  if (signal.aborted) return;
  if (!finalChunk.error)
    return updateResult(name, { status: "done", response: mergeChunk(partial, finalChunk), partial: null });
  updateResult(name, { status: "failed", error: finalChunk.error });
  if (!isOffline(finalChunk.error)) return;
  await waitForServer();
  if (!signal.aborted) resendRequest(name);
}

/**
 * Keep `state[name]` up to date.
 * @type {(name: ResultName, spec: ResultSpec) => void}
 */
export function defineResult(name, spec) {
  specs.set(name, spec);
  const { buildRequest, isReady = () => true, isThrottled = () => false } = spec;
  function syncResult() {
    const request = buildRequest();
    const isRunning = state[name].status === "running";
    if (!state.isInitialized || getStatus(name) !== "waiting" || (isRunning && isThrottled())) return;
    if (request && isReady()) sendRequest(name, request);
    else if (isRunning) {
      abortRequest(name);
      updateResult(name, { request: null, status: "waiting" });
    }
  }
  watchState(() => {
    const { request, status } = state[name];
    return [state.isInitialized, JSON.stringify(buildRequest()), isReady(), isThrottled(), request, status];
  }, syncResult);
}

/** @param {ResultName} name */
export function resendRequest(name) {
  if (state[name].status !== "running") updateResult(name, { request: null });
}

/**
 * Keep the chunks received so far, and send nothing until the current request changes.
 * @param {ResultName} name
 */
export function stopRequest(name) {
  if (!isPending(name)) return;
  abortRequest(name);
  updateResult(name, { request: getCurrentRequest(name), status: "stopped" });
}

/** @param {ResultName} name */
export function clearResult(name) {
  abortRequest(name);
  updateResult(name, EMPTY_RESULT);
}
