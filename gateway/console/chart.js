// A chart of lines over time, drawn by uPlot. Times are shown as they are given, with no shift to another zone.

/**
 * @typedef {{name: string, values: (number | null)[], texts?: string[]}} Series `texts` has the values exactly.
 * @typedef {{times: number[], timeTexts?: string[], timeName: string, series: Series[], height: number, unit?: string}} ChartSpec
 *   Times are seconds since 1970 on the wall clock, in order.
 */

export const MOST_SERIES = 12;
const uPlot = /** @type {any} */ (globalThis).uPlot;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }).format;

const spelt = (/** @type {number} */ time) => new Date(1000 * time).toISOString().replace("T", " ").replace(/(\.000)?Z/, "");

/** The labels of the time axis. A date stands under the first time of each day. @param {number[]} times @param {number} step */
const timeLabels = (times, step) =>
  times.map(spelt).map((text, place, all) => {
    const [date, clock] = text.split(" ");
    if (step >= 86_400) return date;
    return (step >= 60 ? clock.slice(0, 5) : clock) + (all[place - 1]?.startsWith(date) ? "" : `\n${date}`);
  });

export class TimeChart extends HTMLElement {
  /** @type {ChartSpec} */
  spec = { times: [], timeName: "", series: [], height: 0 };
  /** @type {any} */
  #plot;
  #sizes = new ResizeObserver(() => this.#plot?.setSize({ width: this.clientWidth, height: this.spec.height }));

  connectedCallback() {
    this.#draw();
    this.#sizes.observe(this);
  }

  disconnectedCallback() {
    this.#sizes.disconnect();
    this.#plot?.destroy();
  }

  /** Takes other values for the same lines. @param {ChartSpec} spec */
  update(spec) {
    const isAlike = spec.series.length === this.spec.series.length;
    this.spec = spec;
    if (isAlike) return this.#plot?.setData(this.#data());
    this.#plot?.destroy();
    this.#draw();
  }

  repaint() {
    this.#plot?.redraw(false, true);
  }

  #data() {
    return [this.spec.times, ...this.spec.series.map((it) => it.values)];
  }

  #draw() {
    // A canvas cannot read the style sheet's colours by itself.
    const colour = (/** @type {string} */ name) => () => {
      this.style.outlineColor = `var(--${name})`;
      return getComputedStyle(this).outlineColor;
    };
    const axis = { stroke: colour("faint"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
    const { timeName, series, height, unit = "" } = this.spec;
    /** @typedef {(plot: unknown, value: number?, series: number, place: number?) => string} LegendValue */
    /** @type {LegendValue} */
    const timeText = (_, time, __, place) => (time === null || place === null ? "–" : (this.spec.timeTexts?.[place] ?? spelt(Math.floor(time))));
    /** @type {LegendValue} */
    const valueText = (_, value, line, place) => (value === null || place === null ? "–" : (this.spec.series[line - 1].texts?.[place] ?? `${value}${unit}`));
    this.#plot = new uPlot({
      width: this.clientWidth, height, padding: [10, 36, 0, 0],
      tzDate: (/** @type {number} */ time) => uPlot.tzDate(new Date(1000 * time), "Etc/UTC"),
      scales: { y: { range: (/** @type {unknown} */ _, /** @type {number} */ low, /** @type {number} */ high) => uPlot.rangeNum(Math.min(0, low), Math.max(0, high) || 1, 0.1, true) } },
      axes: [
        { ...axis, space: 90, size: 44, values: (/** @type {unknown} */ _, /** @type {number[]} */ times, /** @type {unknown} */ __, /** @type {unknown} */ ___, /** @type {number} */ step) => timeLabels(times, step) },
        { ...axis, size: 58, values: (/** @type {unknown} */ _, /** @type {number[]} */ levels) => levels.map((it) => compact(it) + unit) },
      ],
      series: [
        { label: timeName, value: timeText },
        ...series.map(({ name }, place) => ({ label: name, stroke: colour(`series-${place % 6}`), width: 2, dash: place < 6 ? [] : [6, 4], spanGaps: true, value: valueText })),
      ],
    }, this.#data(), this);
  }
}

customElements.define("time-chart", TimeChart);

export const repaintCharts = () => document.querySelectorAll("time-chart").forEach((it) => /** @type {TimeChart} */ (it).repaint());

/** @param {string} label @param {ChartSpec} spec */
export function chart(label, spec) {
  const element = Object.assign(new TimeChart(), { spec, role: "figure", ariaLabel: label });
  return /** @type {HTMLElement} */ (element);
}
