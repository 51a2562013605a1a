// The lesson's quiz: the user rates three completions, and then sees the computed ratings.

import { $, $$, markPressed, onAction } from "./dom.js";
import { defineResult, isCurrent } from "./results.js";
import { bindHtml, bindStatus } from "./status.js";
import { isTabVisible, state, updateState, watchView } from "./store.js";

/** Each language has its own completions. After the first answer, the quiz keeps its language. */
export const getQuizLanguage = () => state.quizAnswers?.language ?? state.language;

function renderAnswers() {
  $$(".question").forEach((question, i) => {
    const rating = state.quizAnswers?.ratings[i];
    markPressed("rate", rating, question);
    question.classList.toggle("answered", Boolean(rating));
    $(".verdict", question).hidden = !rating;
  });
}

defineResult("quiz", {
  handler: "create_quiz",
  buildRequest: () => ({ language: getQuizLanguage() }),
  isReady: () => isTabVisible("lesson"),
});
bindHtml("lesson", "quiz", "#quiz");
bindStatus("lesson", "quiz");
watchView("lesson", () => [state.quiz.response, state.quizAnswers], renderAnswers);

onAction("rate", (rating, button) => {
  if (!isCurrent("quiz")) return;
  const index = $$(".question").findIndex((question) => question.contains(button));
  const ratings = { ...state.quizAnswers?.ratings, [index]: rating };
  updateState({ quizAnswers: { language: getQuizLanguage(), ratings } });
});
