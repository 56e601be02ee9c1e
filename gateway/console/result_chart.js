// A result as a chart. The user chooses its time, its measures and its keys.

import { MOST_SERIES, chart } from "./chart.js";
import { count, empty, h } from "./dom.js";

/** @typedef {import("./statements.js").Result} Result */
/** @typedef {{time: number, measures: number[], keys: number[]}} Choice Each is the place of a column. */

export const isNumber = (/** @type {{type: string}} */ column) => /^(TINYINT|SMALLINT|INT|BIGINT|BIGNUMERIC|FLOAT|DOUBLE|DECIMAL\(.*\))$/.test(column.type);
export const text = (/** @type {unknown} */ value) => (value === null ? "NULL" : typeof value === "string" ? value : JSON.stringify(value));

/** The seconds since 1970 that a time's own digits give, whatever its offset. NaN for anything else. @param {unknown} value */
function wallTime(value) {
  const parts = /^(\d{4})[-/](\d\d)(?:[-/](\d\d)(?:[ T](\d\d)(?::(\d\d)(?::(\d\d(?:\.\d+)?))?(?:Z| ?[+-][\d:]+)?)?)?)?$/.exec(text(value));
  if (!parts) return NaN;
  const [, year, month, day = "01", hour = "00", minute = "00", second = "0"] = parts;
  return Date.parse(`${year}-${month}-${day}T${hour}:${minute}:00Z`) / 1000 + Number(second);
}

/** How many different combinations of some columns the rows have. @param {unknown[][]} rows @param {number[]} places */
const combinations = (rows, places) => new Set(rows.map((row) => JSON.stringify(places.map((place) => row[place])))).size;

/** @param {Result} result @param {number[]} times @returns {Choice} */
function defaults({ columns, rows }, times) {
  const [time, places] = [times[0], columns.map((_, place) => place).filter((place) => !times.includes(place))];
  const [measures, keys] = [places.filter((place) => isNumber(columns[place])), places.filter((place) => !isNumber(columns[place]))];
  const isAggregate = (/** @type {number} */ place) => /count|sum|avg|mean|min|max|median|total|percentile/i.test(columns[place].name);
  const unlikeKey = (/** @type {number} */ place) => (Number(isAggregate(place)) + Number(!/INT$/.test(columns[place].type))) * rows.length + combinations(rows, [place]);
  // While several rows make one point, the number that is most like a key becomes one.
  for (const place of measures.toSorted((a, b) => unlikeKey(a) - unlikeKey(b)).slice(0, -1)) {
    if (combinations(rows, [time, ...keys, place]) > combinations(rows, [time, ...keys])) keys.push(...measures.splice(measures.indexOf(place), 1));
  }
  return { time, measures, keys };
}

/** @param {Result} result @param {Choice} choice */
function drawn({ columns, rows: all, is_cut: isCut, next_offset: next }, { time, measures, keys }) {
  const rows = all.filter((row) => row[time] !== null).sort((a, b) => wallTime(a[time]) - wallTime(b[time]));
  if (!measures.length) return [empty("Nothing to chart", "Choose a measure.")];
  const keyOf = (/** @type {unknown[]} */ row) => keys.map((place) => `${columns[place].name} = ${row[place] === "NULL" ? "'NULL'" : text(row[place])}`).join(", ");
  if (new Set(rows.map((row) => `${wallTime(row[time])} ${keyOf(row)}`)).size < rows.length) {
    return [empty("Several rows have the same time and keys", "Choose the keys that tell them apart, or aggregate them in the query.")];
  }
  const timeTexts = [...new Set(rows.map((row) => text(row[time])))];
  const groups = [...Map.groupBy(rows, keyOf)];
  groups.sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
  const lines = groups.flatMap(([key, own]) => measures.map((place) => ({ key, own, place })));
  const series = lines.slice(0, MOST_SERIES).map(({ key, own, place }) => {
    const byTime = new Map(own.map((row) => [text(row[time]), text(row[place])]));
    const texts = timeTexts.map((at) => byTime.get(at) ?? "NULL");
    const name = [measures.length > 1 || !key ? columns[place].name : "", key].filter(Boolean).join(" · ");
    return { name, texts, values: texts.map((it) => (Number.isFinite(Number(it)) ? Number(it) : null)) };
  });
  const notes = [
    `${measures.map((place) => columns[place].name).join(", ")} by ${columns[time].name}, with the times as the table has them.`,
    lines.length > MOST_SERIES && `These are the first ${MOST_SERIES} of ${count(lines.length)} lines.`,
    (isCut || next !== null) && `It has only the first ${count(all.length)} rows.`,
  ];
  return [
    chart("The result over time", { times: timeTexts.map(wallTime), timeTexts, timeName: columns[time].name, series, height: 300 }),
    h("p.faint", {}, notes.filter(Boolean).join(" ")),
  ];
}

/** @param {Result} result */
export function asChart(result) {
  const { columns, rows } = result;
  const places = columns.map((_, place) => place);
  const times = places.filter((place) => rows.some((row) => row[place] !== null) && rows.every((row) => row[place] === null || !Number.isNaN(wallTime(row[place]))));
  if (!times.length || !columns.some(isNumber)) return empty("Nothing to chart", "A chart needs a column of numbers, and one of times such as 2024-03-09 13:00.");
  const [choice, body] = [defaults(result, times), h("div")];
  const draw = () => body.replaceChildren(...drawn(result, choice));
  const boxes = (/** @type {string} */ title, /** @type {number[]} */ offered, /** @type {number[]} */ chosen) =>
    h("fieldset.row", {}, h("legend", {}, title), offered.map((place) => {
      const onchange = () => (chosen.includes(place) ? chosen.splice(chosen.indexOf(place), 1) : chosen.push(place), draw());
      return h("label", {}, h("input", { type: "checkbox", checked: chosen.includes(place), onchange }), ` ${columns[place].name}`);
    }));
  const onchange = (/** @type {{target: HTMLSelectElement}} */ event) => ((choice.time = Number(event.target.value)), draw());
  draw();
  return h("div.card.stack", {},
    h("div.row", {},
      h("fieldset", {}, h("legend", {}, "Time"), h("select", { "aria-label": "Time", onchange }, times.map((place) => h("option", { value: place }, columns[place].name)))),
      boxes("Measures", places.filter((place) => isNumber(columns[place])), choice.measures),
      boxes("Keys", places.filter((place) => times.length > 1 || place !== choice.time), choice.keys)),
    body);
}
