// The page of projections.

import { call, identity, quote } from "./api.js";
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
    h("label.field", {}, "Lag beyond which it answers no query", h("span.row", {},
      h("input", { name: "lag", type: "number", min: 0, value: 5, required: true }),
      h("select", { name: "unit", "aria-label": "Unit" }, [["s", "seconds"], ["min", "minutes"], ["h", "hours"]].map(([value, word]) => h("option", { value, selected: value === "min" }, word))))),
  ];
  dialog("New projection", fields, "Create", (form) =>
    call("POST", "/projections", { body: { name: form.get("name"), sql: form.get("sql"), options: { "max-lag": `${form.get("lag")} ${form.get("unit")}` } } }));
}

/** @param {import("./api.js").Projection} it @param {number} place @param {boolean} mayManage */
async function card(it, place, mayManage) {
  const [name, path] = [`${it.schema_name}.${it.name}`, `/projections/${encodeURIComponent(`${quote(it.schema_name)}.${quote(it.name)}`)}`];
  /** @type {{at: string, lag_seconds: number?}[]} One that could not be opened has none. */
  const history = place < MOST_CHARTS ? await call("GET", `${path}/history`).catch(() => []) : [];
  const times = history.map(({ at }) => Date.parse(at) / 1000 - 60 * new Date(at).getTimezoneOffset());
  const series = [{ name: "lag", values: history.map((sample) => sample.lag_seconds) }];
  const [verb, done] = it.state === "suspended" ? ["Resume", "is resumed"] : ["Suspend", "is suspended"];
  const confirming = (/** @type {string} */ verb, /** @type {string} */ warning, /** @type {() => Promise<unknown>} */ work) => () =>
    dialog(`${verb} ${name}?`, [h("p", {}, warning)], verb, work);
  const asked = it.hits + it.misses;
  return h("section.card.stack", { "data-key": path, "aria-label": name },
    h("div.row", {},
      h("h2", {}, name), badge(it.state), it.automatic && badge("automatic"),
      it.backfilled !== null && [h("progress", { value: it.backfilled, "aria-label": "Backfill" }), h("span.faint", {}, `about ${Math.floor(it.backfilled * 100)}%`)],
      (it.lag_seconds ?? 0) > (it.max_lag_seconds ?? Infinity) && badge("lag_exceeded"),
      h("span.faint", {}, `on ${it.source ?? "an unknown table"}${it.slice ? `, in slices of ${it.slice}` : ""}`),
      mayManage && [button(verb, () => act(() => call("POST", `${path}/${verb.toLowerCase()}`), `${name} ${done}.`), "end"),
      button("Rebuild", confirming("Rebuild", "It reads its whole table again.", () => call("POST", `${path}/rebuild`))),
      button("Drop", confirming("Drop", "Its slices are deleted, and its queries go back to the table. Slices of rows that the table no longer has cannot be made again.", () => call("DELETE", path)), "danger")]),
    it.error && problem(it.error),
    h("div.split", {},
      h("div.stack", {}, figures([
        ["Lag", seconds(it.lag_seconds), `Beyond ${seconds(it.max_lag_seconds)} it answers no query`],
        ["Hits", count(it.hits)],
        ["Hit rate", asked ? `${count((100 * it.hits) / asked)}%` : "–", "Of the queries that it answered, or came nearest to answering"],
        ["Time saved", seconds(it.seconds_saved), "Measured for queries that have also run with no projection"],
        ["Upkeep", seconds(it.upkeep_seconds), "The time spent on keeping it current"],
        ["Size", bytes(it.bytes)],
      ]), h("details", {}, h("summary", {}, "Query"), h("pre", {}, it.sql))),
      times.length > 1 && chart(`The lag of ${name}`, { times, timeName: "local time", series, height: 130, unit: " s" })));
}

export async function projections() {
  /** @type {[import("./api.js").Projection[], import("./api.js").Identity]} */
  const [all, me] = await Promise.all([call("GET", "/projections"), identity()]);
  const cards = all.map((it, place) => card(it, place, me.manages.some(([schema, name]) => schema === it.schema_name && name === it.name)));
  return h("div.stack", {},
    me.creates_in.length > 0 && h("div.row", {}, button("New projection", create, "primary")),
    all.length ? await Promise.all(cards)
      : empty("No projections yet", "Run your dashboard's queries, and then take the ", h("a", { href: "#advice" }, "advice"), "."));
}
