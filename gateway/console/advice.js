// The page of advice, each piece of which is one click, and of the decisions on automatic projections.

import { call, identity, quote } from "./api.js";
import { act, badge, button, bytes, count, dialog, empty, h, seconds, table } from "./dom.js";
import { run } from "./statements.js";

/**
 * @typedef {{sql: string, queries: number, seconds_spent: number, kind: string, detail: string, time_zone: string?, search_path: string?,
 *   bytes: number?, seconds_saved: number?}} Advice
 * @typedef {{at: string, table_name: string, projection: string, action: string, reason: string, sql: string}} Decision
 */

const MOST_DECISIONS = 100;

/** @param {Advice} it @param {import("./api.js").Identity} me */
function card({ sql, queries, seconds_spent: spent, kind, detail, time_zone: zone, search_path: path }, me) {
  const follow = () => run(sql, { settings: zone && path ? { TimeZone: zone, search_path: path } : {} });
  const title = kind === "drop" ? "Nobody uses this projection" : `${count(queries)} ${queries === 1 ? "query" : "queries"} took ${seconds(spent)}`;
  const mayCreate = me.creates_in.flatMap((schema) => [schema, quote(schema)]).some((schema) => sql.startsWith(`CREATE PROJECTION ${schema}.`));
  const action = kind === "drop" ? button("Drop", () => dialog("Drop this projection?", [h("pre", {}, sql)], "Drop", follow), "danger.end")
    : kind === "create" ? mayCreate && button("Create", () => act(follow, "The projection is created, and backfills."), "primary.end")
    : sql.startsWith("ALTER") && me.is_superuser && button("Enable", () => act(follow, "The role's new connections use projections."), "primary.end");
  return h("section.card", { "data-key": sql }, h("div.row", {}, badge(kind), h("h2", {}, title), action), h("p.faint", {}, detail), h("pre", {}, sql));
}

/** @param {Decision[]} all */
const decisions = (all) =>
  table("Automatic decisions", [["When"], ["Decision"], ["Projection"], ["Reason"]], all.slice(-MOST_DECISIONS).reverse().map((it) => ({
    key: it.at,
    cells: [new Date(it.at).toLocaleString("sv"), badge(it.action), h("details", {}, h("summary", {}, it.projection || `for ${it.table_name}`), h("pre", {}, it.sql)), it.reason],
  })));

export async function advice() {
  /** @type {[Advice[], Decision[], import("./api.js").Identity]} */
  const [all, decided, me] = await Promise.all([call("GET", "/advice", { seconds: 120 }), call("GET", "/decisions"), identity()]);
  const sum = (/** @type {(it: Advice) => number?} */ part) => all.reduce((total, it) => total + (part(it) ?? 0), 0);
  return h("div.stack", {},
    sum((it) => it.bytes) > 0 && h("p", {}, `Together these would take about ${bytes(sum((it) => it.bytes))}, and would have saved about ${seconds(sum((it) => it.seconds_saved))}.`),
    all.length ? all.map((it) => card(it, me))
      : empty("Nothing to advise", "No recent aggregate lacks a projection that would be much smaller than its table. Open your dashboards, and look again."),
    decided.length > 0 && [h("h2", {}, "Automatic projections"), decisions(decided)]);
}
