// The constants that `build_page_data` in ui/page.py embeds in the page.

/**
 * @type {{
 *   catalogs: Record<string, Record<string, string>>,
 *   knobs: string[],
 *   off: Knobs,
 *   sliders: string[],
 *   seeds: number,
 *   mostOpened: number,
 *   steps: { name: string, tab: string, writing: boolean, section: string | null, controls: Record<string, Controls> }[],
 *   models: Record<string, { examples: string[], length: number, chat: boolean, letters: boolean, mayChange: boolean }>,
 * }}
 */
export const DATA = JSON.parse(document.getElementById("minigpt-data")?.textContent ?? "");

/** @type {(values: Knobs) => Knobs} */
export const pickKnobs = (values) => Object.fromEntries(DATA.knobs.map((name) => [name, values[name]]));
