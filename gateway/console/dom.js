// Builds the page. Every string becomes a text node or an attribute, and none is ever read as HTML.

import { Problem } from "./api.js";
import { TimeChart } from "./chart.js";

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @param {string} name A tag, and classes after dots.
 * @param {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} attributes
 * @param {(Child | Child[])[]} children
 */
export function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(node, { [key]: value });
    else if (value !== false && value !== undefined) node.setAttribute(key, value === true ? "" : String(value));
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

/**
 * Gives `parent` children like these, and keeps the nodes that it can, with their focus and their open details.
 * @param {Element} parent
 * @param {Node[]} wanted
 */
export function patch(parent, wanted) {
  const identity = (/** @type {Node} */ node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;
  const spare = [...parent.childNodes];
  const kept = wanted.map((fresh) => {
    const place = spare.findIndex((old) => identity(old) === identity(fresh));
    if (place < 0) return fresh;
    const [old] = spare.splice(place, 1);
    if (old instanceof TimeChart && fresh instanceof TimeChart) old.update(fresh.spec);
    else if (old instanceof Element && fresh instanceof Element) {
      for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      if (old instanceof HTMLElement && fresh instanceof HTMLElement) old.onclick = fresh.onclick;
      patch(old, [...fresh.childNodes]);
    } else if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return old;
  });
  spare.forEach((node) => node.remove());
  kept.forEach((node, place) => parent.childNodes[place] === node || parent.insertBefore(node, parent.childNodes[place] ?? null));
}

/** @param {string} id */
export const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {unknown} error */
export const problem = (error) =>
  h("div.problem", {}, h("p", {}, error instanceof Error ? error.message : String(error)),
    error instanceof Problem && error.hint && h("p.faint", {}, error.hint));

let clearing = 0;

/**
 * Does something, says how that went, and has the page loaded again.
 * @param {() => Promise<unknown>} work
 * @param {string} [done] What to say, unless the work gives that.
 */
export async function act(work, done) {
  const news = await work().then((said) => h("div.card", {}, done ?? String(said)), problem);
  part("news").replaceChildren(news);
  clearTimeout(clearing);
  clearing = setTimeout(() => news.remove(), news.matches(".problem") ? 20_000 : 4000);
  dispatchEvent(new Event("changed"));
}

/** The buttons whose work is under way. @type {WeakSet<EventTarget>} */
const busy = new WeakSet();

/** A button that heeds neither the second click of a double click, nor one while it works. @param {string} label @param {() => unknown} work @param {string} [style] */
export function button(label, work, style) {
  const onclick = async (/** @type {MouseEvent & {currentTarget: EventTarget}} */ { detail, currentTarget }) => {
    if (detail > 1 || busy.has(currentTarget)) return;
    busy.add(currentTarget);
    await Promise.resolve(work()).finally(() => busy.delete(currentTarget));
  };
  return h(style ? `button.${style}` : "button", { type: "button", onclick }, label);
}

/**
 * A form that stays open until `submit` has succeeded.
 * @param {string} title
 * @param {Child[]} body
 * @param {string} verb
 * @param {(form: FormData) => Promise<unknown>} submit
 */
export function dialog(title, body, verb, submit) {
  const trouble = h("div", { role: "alert" });
  const onsubmit = (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    if (busy.has(box)) return;
    busy.add(box);
    submit(new FormData(/** @type {HTMLFormElement} */ (event.target))).then(
      () => (box.close(), dispatchEvent(new Event("changed"))),
      (error) => (trouble.replaceChildren(problem(error)), busy.delete(box)),
    );
  };
  const buttons = h("div.row", {}, button("Cancel", () => box.close(), "end"), h("button.primary", {}, verb));
  const form = h("form.stack", { onsubmit }, h("h2", {}, title), body, trouble, buttons);
  const box = /** @type {HTMLDialogElement} */ (h("dialog.card", { "aria-label": title, onclose: () => box.remove() }, form));
  document.body.append(box);
  box.showModal();
}

/** @type {Record<string, string>} */
const TONES = { running: "good", used: "good", create: "good", failed: "bad", position_lost: "bad", drop: "warn", retire: "warn", skip: "bad", backfilling: "warn",
  suspended: "warn", restarting: "warn", starting: "warn", queued: "warn", lag_exceeded: "warn" };

/** @param {string} word */
export const badge = (word) => h(`span.badge.${TONES[word] ?? "plain"}`, {}, word.replaceAll("_", " "));

/** @param {string} title @param {Child[]} advice */
export const empty = (title, ...advice) => h("div.card.empty", {}, h("h2", {}, title), h("p", {}, advice));

/** @param {[string, string, string?][]} facts Each has a name, a value, and perhaps what that means. */
export const figures = (facts) =>
  h("dl", {}, facts.map(([name, value, title]) => h("div", { title }, h("dt", {}, name), h("dd", {}, value))));

/**
 * @param {string} label
 * @param {[string, string?][]} columns Each has a heading, and perhaps a class.
 * @param {{key?: string | number, cells: (Child | Child[])[]}[]} rows
 */
export function table(label, columns, rows) {
  const cell = (/** @type {string} */ tag, /** @type {number} */ place) => `${tag}.${columns[place][1] ?? "text"}`;
  return h("div.card.scroll", { tabindex: 0, role: "region", "aria-label": label }, h("table", {},
    h("thead", {}, h("tr", {}, columns.map(([heading], place) => h(cell("th", place), { scope: "col" }, heading)))),
    h("tbody", {}, rows.map(({ key, cells }) => h("tr", { "data-key": key }, cells.map((it, place) => h(cell("td", place), {}, it)))))));
}

/** @param {number} value */
export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: Math.abs(value) < 10 ? 2 : Math.abs(value) < 100 ? 1 : 0 });

/** @param {number} value @param {[number, string][]} units */
function scaled(value, units) {
  const [size, unit] = units.findLast(([size]) => Math.abs(value) >= size) ?? units[0];
  return `${count(value / size)} ${unit}`;
}

/** @param {number?} value */
export const bytes = (value) => (value === null ? "–" : scaled(value, [[1, "B"], [1e3, "kB"], [1e6, "MB"], [1e9, "GB"], [1e12, "TB"]]));

/** @param {number?} value */
export const seconds = (value) =>
  value === null ? "–" : value === 0 ? "0 s" : scaled(value, [[0.001, "ms"], [1, "s"], [60, "min"], [3600, "h"], [86_400, "d"]]);
