// The SQL editor. It is made once, so that it keeps its result while other pages are shown.

import { call } from "./api.js";
import { badge, button, count, empty, h, problem, seconds, table } from "./dom.js";
import { asChart, isNumber, text } from "./result_chart.js";
import { Unknown, run } from "./statements.js";

/** @typedef {import("./statements.js").Result} Result */

const ENABLED = "table.optimizer.materialization-enabled";
const rowCount = (/** @type {number} */ rows) => `${count(rows)} ${rows === 1 ? "row" : "rows"}`;

/** @param {Result} result */
const asTable = ({ columns, rows }) =>
  table("Result", columns.map((it) => [it.name, isNumber(it) ? "number" : "exact"]),
    rows.map((row) => ({ cells: row.map((value) => (value === null ? h("span.faint", {}, "NULL") : text(value))) })));

/** @param {Result} result */
function shown(result) {
  const took = seconds(result.duration_ms / 1000);
  if (result.tag) {
    const [verb, rows] = [result.tag.replace(/[ \d]+$/, ""), / (\d+)$/.exec(result.tag)?.[1]];
    return h("div.card.row", {}, h("b", {}, "Done"), `${verb}${rows ? `: ${rowCount(Number(rows))}` : ""}`, h("span.faint.end", {}, `in ${took}`));
  }
  const body = h("div", {}, asTable(result));
  const views = Object.entries({ Table: asTable, Chart: asChart }).map(([label, view], place) =>
    h("button", { type: "button", "aria-pressed": String(place === 0), onclick: () => {
      views.forEach((it, other) => it.setAttribute("aria-pressed", String(other === place)));
      body.replaceChildren(view(result));
    } }, label));
  const rows = `${result.is_cut || result.next_offset !== null ? "The first " : ""}${rowCount(result.rows.length)}`;
  return h("div.stack", {}, h("div.row", {}, views, h("span.faint.end", {}, `${rows}, in ${took}`)), body);
}

/** @param {Result} result */
async function decision({ reason, projection, sql, settings, notices = [] }) {
  /** @type {{projection: string?, reason: string, detail: string}[]} Not every statement can be explained. */
  const candidates = reason ? await call("POST", "/explain", { body: { sql, settings }, seconds: 5 }).catch(() => []) : [];
  return [
    h("h2", {}, projection ? `Answered from ${projection}` : reason ? "Answered from the table" : "No table was queried"),
    ...candidates.map((it) => h("div", {}, h("div.row", {}, badge(it.reason), it.projection), h("p.faint", {}, it.detail))),
    ...notices.filter((notice) => !candidates.some((it) => notice.endsWith(it.detail))).map((notice) => h("p.faint.notice", {}, notice)),
  ];
}

function make() {
  const oninput = () => sessionStorage.setItem("sql", input.value);
  const input = /** @type {HTMLTextAreaElement} */ (h("textarea", { rows: 7, "aria-label": "SQL", spellcheck: "false", placeholder: "SELECT * FROM sys.tables", oninput }));
  input.value = sessionStorage.getItem("sql") ?? "";
  const allows = /** @type {HTMLInputElement} */ (h("input", { type: "checkbox", checked: true }));
  const results = h("div.stack.result", {}, empty("No result yet", "Ctrl+Enter runs the statements. A SET holds for those after it."));
  const verdict = h("aside.card.stack", { "aria-label": "Rewrite decision", "aria-live": "polite" }, h("p.faint", {}, "The rewrite decision appears here."));
  const status = h("span.faint", { role: "status" });
  let isCancelled = false;
  const [start, stop] = [button("Run", submit, "primary"), button("Cancel", () => ((isCancelled = true), (status.textContent = "Cancelling…")), "danger")];
  stop.hidden = true;
  const onSilence = (/** @type {boolean} */ isSilent) => (status.textContent = isSilent ? "The server does not answer. Waiting to learn the outcome…" : "");
  const say = (/** @type {string} */ words) => results.append(h("p.faint", {}, words));

  async function submit() {
    if (!stop.hidden || !input.value.trim()) return;
    const [sql, settings] = [input.value, { [ENABLED]: String(allows.checked) }];
    [stop.hidden, start.textContent, isCancelled] = [false, "Running…", false];
    results.replaceChildren();
    verdict.replaceChildren(h("p.faint", {}, "No statement has finished."));
    let [statement, statements] = [0, 1];
    try {
      for (; statement < statements && !isCancelled; statement++) {
        const outcome = await run(sql, { statement, settings, isCancelled: () => isCancelled, onSilence });
        statements = outcome.statements ?? 1;
        verdict.replaceChildren(...(await decision(outcome)));
        results.append(shown(outcome));
      }
      if (isCancelled) say("It was too late to cancel: the statement has finished.");
    } catch (error) {
      results.append(h("div", { role: "alert" }, problem(error)));
      if (statement > 0) say(`The ${statement === 1 ? "statement" : `${statement} statements`} before it took effect.`);
      if (error instanceof Unknown) verdict.replaceChildren(h("p.faint", {}, "The outcome is not known."));
      statement++;
    }
    if (statement < statements) say(`The remaining ${statements - statement === 1 ? "statement was" : `${statements - statement} statements were`} not run.`);
    [stop.hidden, start.textContent, status.textContent] = [true, "Run", ""];
  }

  input.onkeydown = (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat && submit());
  return h("div.stack", {},
    h("div.card.stack", {}, input, h("div.row", {}, start, h("label", {}, allows, " Let projections answer"), status, h("span.end", {}, stop))),
    h("div.split.wide", {}, results, verdict));
}

/** @type {HTMLElement | undefined} */
let page;

export const editor = async () => (page ??= make());
