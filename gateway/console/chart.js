// A line chart over time.

import { h } from "./dom.js";

/** @typedef {{name: string, points: [number, number][]}} Series Times are in milliseconds, and in order. */

export const MOST_SERIES = 6;
const [LEFT, RIGHT, TOP, BOTTOM] = [58, 10, 10, 22];

/** Round values from below `low` to above `high`. @param {number} low @param {number} high */
function ticks(low, high) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(Math.ceil(high / step) - first, 1) + 1 }, (_, index) => (first + index) * step);
}

/**
 * @param {Series[]} series
 * @param {{label: string, spell: (value: number) => string, size: [number, number], limit?: number?, timeZone?: string}} options
 */
export function chart(series, { label, spell, size: [width, height], limit, timeZone }) {
  const points = series.flatMap((it) => it.points);
  const [times, values] = [points.map(([time]) => time), points.map(([, value]) => value)];
  const [first, last] = [Math.min(...times), Math.max(...times)];
  const levels = ticks(Math.min(0, ...values), Math.max(limit ?? 0, ...values));
  const [low, high] = [levels[0], levels[levels.length - 1]];
  const x = (/** @type {number} */ time) => LEFT + (last > first ? (time - first) / (last - first) : 1) * (width - LEFT - RIGHT);
  const y = (/** @type {number} */ value) => TOP + ((high - value) / (high - low)) * (height - TOP - BOTTOM);
  const clock = new Intl.DateTimeFormat("en-GB", last - first > 3 * 86_400_000
    ? { timeZone, dateStyle: "medium" } : { timeZone, timeStyle: last - first < 600_000 ? "medium" : "short" });
  const moment = new Intl.DateTimeFormat("en-GB", { timeZone, dateStyle: "medium", timeStyle: "medium" });
  const rule = (/** @type {string} */ kind, /** @type {number} */ value) => h(`line.${kind}`, { x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) });

  const axes = levels.flatMap((level) => [rule("grid", level), h("text", { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }, spell(level))]);
  const marks = (last - first >= 4000 ? [0, 0.25, 0.5, 0.75, 1] : last - first >= 1000 ? [0, 1] : points.length ? [1] : []).map((share) => {
    const [time, anchor] = [first + share * (last - first), share === 0 ? "start" : share === 1 ? "end" : "middle"];
    return h("text", { x: x(time), y: height - 5, "text-anchor": anchor }, clock.format(time));
  });
  const lines = series.flatMap(({ name, points }, index) => [
    h(`polyline.series-${index}`, { points: points.map(([time, value]) => `${x(time).toFixed(1)},${y(value).toFixed(1)}`).join(" ") }),
    ...(points.length > 100 ? points.slice(-1) : points).map(([time, value]) =>
      h(`circle.series-${index}`, { cx: x(time), cy: y(value), r: 2.5 }, h("title", {}, `${name}: ${spell(value)} at ${moment.format(time)}`))),
  ]);
  const legend = series.map(({ name }, index) => h("span", {}, h(`b.series-${index}`, {}, "● "), name));
  return h("figure.chart", {},
    h("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, axes, marks, limit ? rule("limit", limit) : null, lines),
    h("figcaption.row", {}, legend, limit ? h("span", {}, `- - limit, ${spell(limit)}`) : null));
}
