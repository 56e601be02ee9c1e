// The page of running and recent statements.

import { call } from "./api.js";
import { act, badge, button, count, empty, h, seconds, table } from "./dom.js";
import { cancel, isLive } from "./statements.js";

const MOST_SHOWN = 200;

/** @type {Record<string, string>} */
const WHY = {
  disabled: "Projections were not asked for",
  no_projection: "Its table has no projection",
  shape_mismatch: "It is no plain aggregate of the table",
  non_deterministic: "It gives other values each time",
  filter_not_covered: "It filters on what no projection keeps",
  missing_key: "It groups by what no projection keeps",
  missing_aggregate: "No projection stores an aggregate of it",
  window_misaligned: "Its windows cut through the slices",
  failed: "The projection has failed",
  position_lost: "The projection needs a rebuild",
  out_of_retention: "It reaches back too far",
  backfilling: "The projection was still backfilling",
  lag_exceeded: "The projection lagged too far",
  costlier: "The table was cheaper to read",
};

/** @type {Record<string, (it: import("./api.js").Query) => unknown>} */
const FILTERS = {
  "All but finished loads": (it) => it.state !== "finished" || !/^\s*(COPY|INSERT)\b/i.test(it.sql),
  "Under way": isLive,
  "From a projection": (it) => it.projection,
  "From a table": (it) => it.reason && !it.projection,
  "Failed or cancelled": (it) => ["failed", "cancelled"].includes(it.state),
  All: () => true,
};

let [isBySpeed, filter, search] = [false, Object.keys(FILTERS)[0], ""];
const changed = () => dispatchEvent(new Event("changed"));

export async function queries() {
  /** @type {import("./api.js").Query[]} */
  const logged = await call("GET", "/queries");
  if (!logged.length) return empty("No queries yet", "Connect with psql or JDBC, or use the ", h("a", { href: "#editor" }, "SQL editor"), ".");
  const all = logged.filter((it) => FILTERS[filter](it) && [it.sql, it.role, it.projection, it.error].join("\n").toLowerCase().includes(search.toLowerCase()));
  all.sort((a, b) => Number(isLive(b)) - Number(isLive(a)) || (isBySpeed ? b.duration_ms - a.duration_ms : b.id - a.id));
  const order = (/** @type {string} */ label, /** @type {boolean} */ bySpeed) =>
    h("button", { type: "button", "aria-pressed": String(isBySpeed === bySpeed), onclick: () => ((isBySpeed = bySpeed), changed()) }, label);
  const rows = all.slice(0, MOST_SHOWN).map((it) => ({
    key: it.id,
    cells: [
      new Date(it.started_at).toLocaleTimeString("en-GB"),
      it.role,
      [h("details", {}, h("summary", {}, it.sql), h("pre", {}, it.sql)), it.error && h("p.faint", {}, it.error)],
      it.projection ? h("span.badge.good", {}, it.projection) : it.reason && h("span.faint", { title: it.reason }, WHY[it.reason] ?? it.reason),
      seconds(it.duration_ms / 1000),
      count(it.rows),
      h("div.row", {}, badge(it.state), isLive(it) && button("Cancel", () => act(() => cancel(it.id)), "danger")),
    ],
  }));
  return h("div.stack", {},
    h("div.row", {}, order("Newest", false), order("Slowest", true),
      h("select", { "aria-label": "Show", onchange: (event) => ((filter = event.target.value), changed()) },
        Object.keys(FILTERS).map((name) => h("option", { selected: name === filter }, name))),
      h("input", { type: "search", "aria-label": "Search", placeholder: "Search", value: search, oninput: (event) => ((search = event.target.value), changed()) }),
      h("span.faint.end", {}, `${count(rows.length)} of ${count(logged.length)}`)),
    table("Queries", [["Started"], ["Role"], ["Statement", "long"], ["Projection, or why not"], ["Took", "number"], ["Rows", "number"], ["State"]], rows));
}
