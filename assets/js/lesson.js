// The lesson's steps, and the bar that displays the current one on every tab.

import { buildPlaygroundReset } from "./completions.js";
import { setControls } from "./controls.js";
import { DATA } from "./data.js";
import { $, $$, createElement, onAction } from "./dom.js";
import { createText } from "./i18n.js";
import { getQuizLanguage } from "./quiz.js";
import { isPending } from "./results.js";
import { state, updateState, watchState, watchView } from "./store.js";

const STEP_NAMES = [...DATA.steps.map((step) => step.name), "worksheet"];
const getStepIndex = () => STEP_NAMES.indexOf(state.lessonStep?.name ?? "");
/** The bar first asks for a prediction. Once the step is set up, it says what to try. */
const isSetUp = () => state.lessonStep?.setupLanguage === state.language;

/** @param {string} name */
const getStep = (name) => DATA.steps[STEP_NAMES.indexOf(name)];
/** @param {string} name */
const getControls = (name) => getStep(name).controls[name === "rate" ? getQuizLanguage() : state.language];

/**
 * Each language's lesson has its own model and prompts, so a step that is set up switches to those.
 * @param {string} language
 */
export function switchLanguage(language) {
  const step = isSetUp() ? state.lessonStep : null;
  updateState({ language });
  if (!step || !getStep(step.name)) return; // this server may lack a step that was stored
  const { model, prompt } = getControls(step.name);
  setControls({ model, prompt }, { lessonStep: { ...step, setupLanguage: language } });
}

/**
 * Scroll to `selector` once `tab` is visible and the content above it has its final height.
 * @type {(selector: string, tab: string, isRendered?: () => boolean) => void}
 */
function scrollToSection(selector, tab, isRendered = () => true) {
  const [section] = $$(selector);
  if (state.tab !== tab) return;
  if (!section?.offsetParent || !isRendered())
    return void requestAnimationFrame(() => scrollToSection(selector, tab, isRendered));
  if (section.hasAttribute("tabindex")) section.focus({ preventScroll: true });
  section.scrollIntoView({ block: "start" });
}

function showInLesson() {
  const name = state.lessonStep?.name;
  updateState({ tab: "lesson" });
  scrollToSection(name === "worksheet" ? "#worksheet" : `#step-${name}`, "lesson");
}

/** @param {number} offset */
function advanceStep(offset) {
  const name = STEP_NAMES[getStepIndex() + offset];
  if (!name) return;
  updateState({ lessonStep: { name, setupLanguage: null, showAnswer: false } });
  if (state.tab === "lesson" || name === "rate" || name === "worksheet") showInLesson();
}

/** @type {(labelKey: string, bodyKey: string) => HTMLElement} */
function createParagraph(labelKey, bodyKey) {
  const paragraph = createElement("p");
  paragraph.append(createText("b", { key: labelKey }), " ", createText("span", { key: bodyKey }));
  return paragraph;
}

function renderStepBar() {
  const index = getStepIndex();
  $("#step-bar").hidden = index < 0;
  if (!state.lessonStep || index < 0) return;
  const { name, showAnswer } = state.lessonStep;
  const isLast = name === "worksheet";
  const phase = isSetUp() ? "try" : "predict";

  $("[data-action=showInLesson]").replaceChildren(
    createElement("b", { className: "letter", textContent: `${index + 1}/${STEP_NAMES.length}` }),
    createText("b", { key: isLast ? "worksheet.title" : `lesson.${name}.title` }),
  );
  $("#step-words").replaceChildren(
    isLast
      ? createText("p", { key: "worksheet.questions" })
      : createParagraph(`lesson.${phase}`, `lesson.${name}.${phase}`),
    ...(showAnswer ? [createParagraph("lesson.answered", `lesson.${name}.answer`)] : []),
  );
  const button = $("#step-action");
  const key = !isSetUp() ? "lesson.set_up" : showAnswer ? "lesson.hide_answer" : "lesson.answer";
  button.replaceChildren(createText("span", { key }));
  Object.assign(button.dataset, { action: isSetUp() ? "toggleAnswer" : "setUp", value: name });
  button.classList.toggle("primary", !isSetUp());
  button.hidden = isLast;
  $("[data-action=previousStep]").ariaDisabled = String(index === 0);
  $("[data-action=nextStep]").ariaDisabled = String(isLast);
}

/** The CSS offsets other sticky elements and scroll targets by the bar's height. */
function updateBarHeight() {
  document.documentElement.style.setProperty("--step-bar", `${$("#step-bar").offsetHeight}px`);
}

watchView("step", () => [state.lessonStep, state.language], renderStepBar);
watchState(
  () => [state.mountCounts.step],
  () => new ResizeObserver(updateBarHeight).observe($("#step-bar")),
);

onAction("setUp", (name) => {
  const lessonStep = { name, setupLanguage: state.language, showAnswer: false };
  const { tab, writing: showScoring, section } = getStep(name);
  const defaults = { pinned: {}, sweepKnob: "" }; // the answers assume presets A-F and the default sweep
  setControls(getControls(name), { ...buildPlaygroundReset(), ...defaults, lessonStep, tab, showScoring });
  $("#step-action").focus({ preventScroll: true });
  for (const container of [document.documentElement, $("#page")]) container.scrollTop = 0;
  if (section) scrollToSection(`#${section}`, tab, () => !isPending("inside") && !isPending("ablation"));
});
onAction("toggleAnswer", (_, __, { detail }) => {
  // This button replaces "Set it up", so a double click on that must not reveal the answer.
  const step = state.lessonStep;
  if (step && detail < 2) updateState({ lessonStep: { ...step, showAnswer: !step.showAnswer } });
});
onAction("previousStep", () => advanceStep(-1));
onAction("nextStep", () => advanceStep(1));
onAction("showInLesson", showInLesson);
onAction("leaveLesson", () => {
  updateState({ lessonStep: null });
  $("[role=tab][aria-selected=true]").focus({ preventScroll: true });
});

// css/4-print.css selects what to print by this attribute.
onAction("print", (mode) => {
  document.documentElement.dataset.print = mode;
  print();
});
addEventListener("afterprint", () => document.documentElement.removeAttribute("data-print"));
