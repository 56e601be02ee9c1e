// The page of projections.

import { call, quote } from "./api.js";
import { chart } from "./chart.js";
import { act, badge, button, bytes, count, dialog, empty, figures, h, problem, seconds } from "./dom.js";

const EXAMPLE = `SELECT window_start, window_end, site, COUNT(*)
FROM TABLE(TUMBLE(TABLE clicks, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
GROUP BY window_start, window_end, site`;
/** More would be as many requests at each refresh. */
const MOST_CHARTS = 24;

function create() {
  const fields = [
    h("label.field", {}, "Name", h("input", { name: "name", required: true, placeholder: "schema.name", autocomplete: "off" })),
    h("label.field", {}, "Query", h("textarea", { name: "sql", required: true, rows: 7, placeholder: EXAMPLE, spellcheck: "false" })),
    h("label.field", {}, "Lag beyond which it answers no query", h("input", { name: "lag", placeholder: "5 min" })),
  ];
  dialog("New projection", fields, "Create", (form) =>
    call("POST", "/projections", { name: form.get("name"), sql: form.get("sql"), options: form.get("lag") ? { "max-lag": form.get("lag") } : {} }));
}

/** @param {import("./api.js").Projection} it @param {number} place */
async function card(it, place) {
  const [name, path] = [`${it.schema_name}.${it.name}`, `/projections/${encodeURIComponent(`${quote(it.schema_name)}.${quote(it.name)}`)}`];
  /** @type {{at: string, lag_seconds: number?}[]} One that could not be opened has none. */
  const history = place < MOST_CHARTS ? await call("GET", `${path}/history`).catch(() => []) : [];
  const points = history.flatMap(({ at, lag_seconds: lag }) => (lag === null ? [] : [/** @type {[number, number]} */ ([Date.parse(at), lag])]));
  const [verb, done] = it.state === "suspended" ? ["Resume", "is resumed"] : ["Suspend", "is suspended"];
  const confirming = (/** @type {string} */ verb, /** @type {string} */ warning, /** @type {() => Promise<unknown>} */ work) => () =>
    dialog(`${verb} ${name}?`, [h("p", {}, warning)], verb, work);
  const asked = it.hits + it.misses;
  return h("section.card.stack", { "data-key": path, "aria-label": name },
    h("div.row", {},
      h("h2", {}, name), badge(it.state),
      it.backfilled !== null && [h("progress", { value: it.backfilled, "aria-label": "Backfill" }), h("span.faint", {}, `about ${Math.floor(it.backfilled * 100)}%`)],
      (it.lag_seconds ?? 0) > (it.max_lag_seconds ?? Infinity) && badge("lag_exceeded"),
      h("span.faint", {}, `on ${it.source ?? "an unknown table"}${it.slice ? `, in slices of ${it.slice}` : ""}`),
      button(verb, () => act(() => call("POST", `${path}/${verb.toLowerCase()}`), `${name} ${done}.`), "end"),
      button("Rebuild", confirming("Rebuild", "It reads its whole table again.", () => call("POST", `${path}/rebuild`))),
      button("Drop", confirming("Drop", "Its slices are deleted, and its queries go back to the table. Slices of rows that the table no longer has cannot be made again.", () => call("DELETE", path)), "danger")),
    it.error && problem(it.error),
    h("div.split", {},
      h("div.stack", {}, figures([
        ["Lag", seconds(it.lag_seconds)],
        ["Hits", count(it.hits)],
        ["Hit rate", asked ? `${count((100 * it.hits) / asked)}%` : "–", "Of the queries that it answered, or came nearest to answering"],
        ["Time saved", seconds(it.seconds_saved), "Measured for queries that have also run with no projection"],
        ["Upkeep", seconds(it.upkeep_seconds), "The time spent on keeping it current"],
        ["Size", bytes(it.bytes)],
      ]), h("details", {}, h("summary", {}, "Query"), h("pre", {}, it.sql))),
      points.length > 0 && chart([{ name: "lag", points }], { label: `The lag of ${name}`, spell: (it) => `${count(it)} s`, size: [520, 130], limit: it.max_lag_seconds })));
}

export async function projections() {
  /** @type {import("./api.js").Projection[]} */
  const all = await call("GET", "/projections");
  return h("div.stack", {},
    h("div.row", {}, button("New projection", create, "primary")),
    all.length ? await Promise.all(all.map(card))
      : empty("No projections yet", "Create one, or run your dashboard's queries and then take the ", h("a", { href: "#advice" }, "advice"), "."));
}
