// The page of advice, each piece of which is one click.

import { call, run } from "./api.js";
import { act, badge, button, count, dialog, empty, h, seconds } from "./dom.js";

/** @typedef {{sql: string, queries: number, seconds_spent: number, kind: string, detail: string, time_zone: string?, search_path: string?}} Advice */

/** @param {Advice} it */
function card({ sql, queries, seconds_spent: spent, kind, detail, time_zone: zone, search_path: path }) {
  const follow = () => run(sql, zone && path ? { TimeZone: zone, search_path: path } : {});
  const title = kind === "drop" ? "Nobody uses this projection" : `${count(queries)} ${queries === 1 ? "query" : "queries"} took ${seconds(spent)}`;
  const action = kind === "drop" ? button("Drop", () => dialog("Drop this projection?", [h("pre", {}, sql)], "Drop", follow), "danger.end")
    : kind === "create" ? button("Create", () => act(follow, "The projection is created, and backfills."), "primary.end")
    : sql.startsWith("ALTER") && button("Enable", () => act(follow, "The role's new connections use projections."), "primary.end");
  return h("section.card", { "data-key": sql }, h("div.row", {}, badge(kind), h("h2", {}, title), action), h("p.faint", {}, detail), h("pre", {}, sql));
}

export async function advice() {
  /** @type {Advice[]} */
  const all = await call("GET", "/advice");
  return h("div.stack", {}, all.length ? all.map(card)
    : empty("Nothing to advise", "No recent aggregate lacks a projection that would be much smaller than its table. Open your dashboards, and look again."));
}
