// Translating catalog entries, and HTML that holds their keys, into the page's language.

import { DATA } from "./data.js";
import { $$, createElement } from "./dom.js";
import { state } from "./store.js";

/** @type {(key: string, values?: Record<string, any>) => string} */
export function translateMessage(key, values = {}) {
  return DATA.catalogs[state.language][key].replace(/\{(\w+)\}/g, (_, name) =>
    values[name]?.key ? translateMessage(values[name].key) : `${values[name]}`,
  );
}

/**
 * Translate every catalog key under `root`: data-t is the text, data-label the accessible name,
 * and data-hint the tooltip.
 * @param {ParentNode} root
 */
export function translateElements(root) {
  for (const element of $$("[data-t], [data-label], [data-hint]", root)) {
    const { t: key, values = "{}", label, hint } = element.dataset;
    if (key) element.textContent = translateMessage(key, JSON.parse(values));
    if (label) element.setAttribute("aria-label", translateMessage(label));
    if (hint) element.title = translateMessage(hint);
  }
}

/**
 * An element that displays a message, and is translated again when the language changes.
 * @type {(tag: string, message: Message, className?: string, dataset?: object) => HTMLElement}
 */
export function createText(tag, { key, values = {} }, className = "", dataset = {}) {
  const properties = { className, textContent: translateMessage(key, values) };
  return createElement(tag, properties, { t: key, values: JSON.stringify(values), ...dataset });
}

/** @param {Message} message */
export const createNotice = (message) =>
  createText("p", message, message.key.startsWith("error.") ? "notice error" : "notice");

/**
 * Insert server-rendered HTML. Keyboard focus moves to the same button in it, or the closest match.
 * @type {(target: HTMLElement, html: string) => void}
 */
export function setHtml(target, html) {
  const focused = $$("button", target).find((button) => button === document.activeElement)?.dataset;
  target.innerHTML = html;
  translateElements(target);
  if (!focused) return;
  const buttons = $$("button", target);
  const similar = buttons.filter(({ dataset }) => dataset.action === focused.action);
  const match = similar.find(({ dataset }) => dataset.value === focused.value) ?? similar[0] ?? buttons[0];
  match?.focus({ preventScroll: true });
}
