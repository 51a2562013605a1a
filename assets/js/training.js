// A model in a notebook may be trained while the page is open. Regenerate once its weights stop changing.

import { callServer } from "./bridge.js";
import { buildControlChanges } from "./controls.js";
import { DATA } from "./data.js";
import { getStatus } from "./results.js";
import { GENERATION_NAMES } from "./status.js";
import { state, updateState } from "./store.js";

const POLL_INTERVAL_MS = 1000;

/** @type {ResultName[]} A new version waits for these to finish, or else training would starve them. */
const SLOW_RESULTS = [...GENERATION_NAMES, "sweep"];

async function checkWeightsVersion() {
  if (!state.isInitialized || document.hidden || !DATA.models[state.controls.model].mayChange) return;
  const response = await callServer("get_weights_version", {});
  if (response.error) return;
  const { weights_version } = response;
  if (weights_version === state.controls.weights_version) updateState({ isTraining: false });
  else if (SLOW_RESULTS.every((name) => getStatus(name) !== "running"))
    updateState({ ...buildControlChanges({ weights_version }), isTraining: true });
}

const pollWeights = () => checkWeightsVersion().finally(() => setTimeout(pollWeights, POLL_INTERVAL_MS));
if (Object.values(DATA.models).some((model) => model.mayChange)) pollWeights();
