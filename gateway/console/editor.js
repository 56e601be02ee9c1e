// The SQL editor. It is made once, so that it keeps its text and its result while other pages are shown.

import { call, run } from "./api.js";
import { MOST_SERIES, chart } from "./chart.js";
import { act, badge, button, count, empty, h, problem, seconds, table } from "./dom.js";

/** @typedef {import("./api.js").Query & import("./api.js").Rows} Result */

const ENABLED = "table.optimizer.materialization-enabled";
const isNumber = (/** @type {{type: string}} */ column) => /^(TINYINT|SMALLINT|INT|BIGINT|FLOAT|DOUBLE|DECIMAL\(.*\))$/.test(column.type);
const text = (/** @type {unknown} */ value) => (typeof value === "string" ? value : JSON.stringify(value));

/** @param {Result} result */
const asTable = ({ columns, rows }) =>
  table("Result", columns.map((it) => [it.name, isNumber(it) ? "number" : "text"]),
    rows.map((row) => ({ cells: row.map((value) => (value === null ? h("span.faint", {}, "NULL") : text(value))) })));

/** The first time against each number, with a line for each value of the other columns. @param {Result} result */
function asChart({ columns, rows }) {
  const isTime = (/** @type {number} */ place) => /^\d{4}-\d\d-\d\d/.test(text(rows.find((row) => row[place] !== null)?.[place] ?? ""));
  const places = columns.map((_, place) => place);
  const [time, numbers] = [places.find(isTime), places.filter((place) => isNumber(columns[place]))];
  if (time === undefined || !numbers.length) return empty("Nothing to chart", "A chart needs a column of times and one of numbers.");
  const labels = places.filter((place) => !isTime(place) && !numbers.includes(place));
  const labelled = (/** @type {unknown[]} */ row) => labels.map((place) => text(row[place]));
  // A number is a key if the rows differ in nothing else.
  while (numbers.length > 1 && new Set(rows.map((row) => [row[time], ...labelled(row)].join())).size < rows.length) labels.push(...numbers.splice(0, 1));
  /** @type {Map<string, [number, number][]>} */
  const lines = new Map();
  for (const place of numbers) {
    for (const row of rows) {
      const at = text(row[time]).replace(" ", "T");
      const point = /** @type {[number, number]} */ ([Date.parse(/T[\d:.]*$/.test(at) ? `${at}Z` : at), Number(text(row[place]))]);
      const name = [columns[place].name, ...labelled(row)].join(" · ");
      if (point.every(Number.isFinite)) lines.set(name, [...(lines.get(name) ?? []), point]);
    }
  }
  const series = [...lines].slice(0, MOST_SERIES).map(([name, points]) => ({ name, points: points.sort((a, b) => a[0] - b[0]) }));
  const spell = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }).format;
  return h("div.card", {}, chart(series, { label: "The result over time", spell, size: [800, 300], timeZone: "UTC" }),
    lines.size > MOST_SERIES && h("p.faint", {}, `These are the first ${MOST_SERIES} of ${lines.size} lines.`));
}

/** @param {Result} result */
function shown(result) {
  if (!result.columns.length) return [empty("Done", `It took ${seconds(result.duration_ms / 1000)}.`)];
  const body = h("div", {}, asTable(result));
  const views = Object.entries({ Table: asTable, Chart: asChart }).map(([label, view], place) =>
    h("button", { type: "button", "aria-pressed": String(place === 0), onclick: () => {
      views.forEach((it, other) => it.setAttribute("aria-pressed", String(other === place)));
      body.replaceChildren(view(result));
    } }, label));
  const rows = `${result.next_offset === null ? "" : "The first "}${count(result.rows.length)} ${result.rows.length === 1 ? "row" : "rows"}`;
  return [h("div.row", {}, views, h("span.faint.end", {}, `${rows}, in ${seconds(result.duration_ms / 1000)}`)), body];
}

/** @param {Result} result @param {string} sql @param {Record<string, string>} settings */
async function decision({ reason, projection, notices = [] }, sql, settings) {
  /** @type {{projection: string?, reason: string, detail: string}[]} Not every statement can be explained. */
  const candidates = reason ? await call("POST", "/explain", { sql, settings }).catch(() => []) : [];
  return [
    h("h2", {}, projection ? `Answered from ${projection}` : reason ? "Answered from the table" : "No table was queried"),
    ...candidates.map((it) => h("div", {}, h("div.row", {}, badge(it.reason), it.projection), h("p.faint", {}, it.detail))),
    ...notices.filter((notice) => !candidates.some((it) => notice.endsWith(it.detail))).map((notice) => h("p.faint", {}, notice)),
  ];
}

function make() {
  const input = /** @type {HTMLTextAreaElement} */ (h("textarea", { rows: 7, "aria-label": "SQL", spellcheck: "false", placeholder: "SELECT * FROM sys.tables" }));
  const allows = /** @type {HTMLInputElement} */ (h("input", { type: "checkbox", checked: true }));
  const result = h("div.stack.result", {}, empty("No result yet", "Ctrl+Enter runs the statement."));
  const verdict = h("aside.card.stack", { "aria-label": "Rewrite decision", "aria-live": "polite" }, h("p.faint", {}, "The rewrite decision appears here."));
  let running = 0;
  const [start, stop] = [button("Run", submit, "primary"), button("Cancel", () => act(() => call("DELETE", `/queries/${running}`), "The query is cancelled."), "danger")];
  stop.hidden = true;

  async function submit() {
    if (!stop.hidden || !input.value.trim()) return;
    const [sql, settings] = [input.value, { [ENABLED]: String(allows.checked) }];
    [stop.hidden, start.textContent] = [false, "Running…"];
    try {
      const outcome = await run(sql, settings, (id) => (running = id));
      verdict.replaceChildren(...(await decision(outcome, sql, settings)));
      result.replaceChildren(...shown(outcome));
    } catch (error) {
      verdict.replaceChildren(h("p.faint", {}, "The statement has not finished."));
      result.replaceChildren(h("div", { role: "alert" }, problem(error)));
    }
    [stop.hidden, start.textContent] = [true, "Run"];
  }

  input.onkeydown = (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit());
  return h("div.stack", {},
    h("div.card.stack", {}, input, h("div.row", {}, start, stop, h("label", {}, allows, " Let projections answer"))),
    h("div.split.wide", {}, result, verdict));
}

/** @type {HTMLElement | undefined} */
let page;

export const editor = async () => (page ??= make());
