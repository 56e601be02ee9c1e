// The page of jobs, each with its graph of operators.

import { call } from "./api.js";
import { badge, count, empty, figures, h, problem } from "./dom.js";

/**
 * @typedef {{depth: number, text: string, rows: number?}} Operator
 * @typedef {{id: string, name: string, state: string, rows_in: number, rows_out: number, late_rows: number, watermark: string?,
 *   error: string?, checkpoints: number, sql: string, operators: Operator[]}} Job
 */

/** The last look, from which the rates are reckoned. */
let last = { at: 0, jobs: /** @type {Job[]} */ ([]) };

/** @param {Job} job @param {number} now */
function card(job, now) {
  const before = last.jobs.find((it) => it.id === job.id);
  const rate = (/** @type {number} */ rows, /** @type {number | null | undefined} */ earlier) =>
    typeof earlier === "number" && earlier <= rows ? count(((rows - earlier) * 1000) / (now - last.at)) : "–";
  /** The operator in this place, under its inputs. @param {number} place @returns {HTMLElement} */
  const graph = (place) => {
    const [{ depth, text, rows }, inputs] = [job.operators[place], /** @type {HTMLElement[]} */ ([])];
    for (let next = place + 1; job.operators[next]?.depth > depth; next++) {
      if (job.operators[next].depth === depth + 1) inputs.push(graph(next));
    }
    const [name] = text.split(":");
    return h("div.operator", {}, h("div.inputs", {}, inputs),
      h("div.box", { title: text }, h("b", {}, name), h("code", {}, text.slice(name.length + 1))),
      depth > 0 && h("div.flow", {}, rows === null ? "↓" : `↓ ${count(rows)} rows, ${rate(rows, before?.operators[place]?.rows)}/s`));
  };
  return h("section.card.stack", { "data-key": job.id, "aria-label": job.name },
    h("div.row", {}, h("h2", {}, job.name), badge(job.state)),
    job.error && problem(job.error),
    h("div.split", {},
      h("div.stack", {}, figures([
        ["Rows in, a second", rate(job.rows_in, before?.rows_in)],
        ["Rows in", count(job.rows_in)],
        ["Rows out", count(job.rows_out)],
        ["Late rows", count(job.late_rows)],
        ["Checkpoints", count(job.checkpoints)],
        ["Watermark", job.watermark?.slice(0, 19) ?? "–"],
      ]), h("pre", {}, job.sql)),
      job.operators.length > 0 && h("div.scroll", { tabindex: 0, role: "group", "aria-label": "Operators" }, graph(0))));
}

export async function jobs() {
  /** @type {Job[]} */
  const all = await call("GET", "/jobs");
  const now = performance.now();
  const cards = all.map((job) => card(job, now));
  last = { at: now, jobs: all };
  return h("div.stack", {}, all.length ? cards : empty("No jobs", "An INSERT INTO … SELECT from a topic or a database's log starts one."));
}
