// Querying and creating elements.
// A user's or a model's text only ever enters the page as textContent, or escaped by Jinja.

/**
 * `querySelector` that throws if nothing matches.
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} selector
 * @param {ParentNode} root
 * @returns {T}
 */
export function $(selector, root = document) {
  const element = root.querySelector(selector);
  if (!element) throw new Error(`No element matches ${selector}`);
  return /** @type {T} */ (element);
}

/** @type {(selector: string, root?: ParentNode) => HTMLElement[]} */
export const $$ = (selector, root = document) => Array.from(root.querySelectorAll(selector));

/** @type {(tag: string, properties?: object, dataset?: object) => HTMLElement} */
export function createElement(tag, properties = {}, dataset = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.dataset, dataset);
  return element;
}

/**
 * Add a delegated listener: it handles events inside any element that matches `selector`, now or later.
 * @template {keyof DocumentEventMap} Type
 * @param {Type} type
 * @param {string} selector
 * @param {(target: HTMLElement, event: DocumentEventMap[Type]) => void} handler
 */
export function onEvent(type, selector, handler) {
  document.addEventListener(type, (event) => {
    const target = event.target instanceof Element && event.target.closest(selector);
    if (target) handler(/** @type {HTMLElement} */ (target), event);
  });
}

/** @typedef {(value: string, button: HTMLElement, event: MouseEvent) => void} ActionHandler */
/** @type {Map<string | undefined, ActionHandler>} */
const actionHandlers = new Map();
onEvent("click", "[data-action]", (button, event) => {
  actionHandlers.get(button.dataset.action)?.(button.dataset.value ?? "", button, event);
});

/**
 * Handle clicks on the buttons with this data-action. `handler` receives the button's data-value.
 * @type {(action: string, handler: ActionHandler) => void}
 */
export const onAction = (action, handler) => actionHandlers.set(action, handler);

/**
 * Of the buttons with this data-action, mark the one with this data-value.
 * @type {(action: string, value: unknown, root?: ParentNode) => void}
 */
export function markPressed(action, value, root = document) {
  for (const button of $$(`[data-action="${action}"]`, root)) {
    const isPressed = button.dataset.value === String(value);
    button.classList.toggle("pressed", isPressed);
    if (button.tagName === "BUTTON") button.setAttribute("aria-pressed", String(isPressed));
  }
}

/**
 * Scroll the ancestor that matches `selector` until `element` is visible, without scrolling the page.
 * @type {(element: HTMLElement, selector: string) => void}
 */
export function scrollWithin(element, selector) {
  const container = element.closest(selector);
  if (!container) return;
  const [inner, outer] = [element.getBoundingClientRect(), container.getBoundingClientRect()];
  const margin = Math.min(inner.height, container.scrollHeight - container.clientHeight); // for a sticky row
  if (inner.top >= outer.top && inner.bottom + margin <= outer.bottom) return;
  container.scrollTop += inner.top - outer.top - outer.height / 2;
}

export const getRandomUint32 = () => crypto.getRandomValues(new Uint32Array(1))[0];
