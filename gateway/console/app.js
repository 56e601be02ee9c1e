// Shows the page that the address names, and keeps that current.

import { advice } from "./advice.js";
import { identity } from "./api.js";
import { repaintCharts } from "./chart.js";
import { h, part, patch, problem } from "./dom.js";
import { editor } from "./editor.js";
import { jobs } from "./jobs.js";
import { projections } from "./projections.js";
import { queries } from "./queries.js";
import { tables } from "./tables.js";

/** @typedef {{title: string, lead: string, load: () => Promise<HTMLElement>, every?: number}} Page It is loaded again `every` so many ms. */

/** @type {Map<string, Page>} */
const PAGES = new Map([
  ["#projections", { title: "Projections", lead: "Whether each is fresh, and what it has saved since the server started.", load: projections, every: 2000 }],
  ["#advice", { title: "Advice", lead: "What would speed up the queries of the last days, and what was decided automatically.", load: advice, every: 30_000 }],
  ["#queries", { title: "Queries", lead: "What is running, what has run, and what answered it.", load: queries, every: 1500 }],
  ["#editor", { title: "SQL", lead: "Run a statement, and see whether a projection answers it.", load: editor }],
  ["#jobs", { title: "Jobs", lead: "Streaming jobs, from their sources down to their sinks.", load: jobs, every: 2000 }],
  ["#tables", { title: "Tables", lead: "Those that you may select from.", load: tables, every: 5000 }],
]);

const current = () => /** @type {Page} */ (PAGES.get(location.hash) ?? PAGES.get("#projections"));
let [turn, timer] = [0, 0];

async function refresh() {
  const [page, own] = [current(), ++turn];
  clearTimeout(timer);
  if (!document.hidden || !part("page").hasChildNodes()) {
    const outcome = await page.load().then((content) => ({ content }), (error) => ({ error }));
    if (own !== turn) return;
    patch(part("trouble"), "error" in outcome ? [problem(outcome.error), h("p.faint", {}, "This page keeps trying.")] : []);
    // Figures that may be out of date are not shown.
    if ("error" in outcome) part("page").replaceChildren();
    else if (!part("role").hasChildNodes()) identity().then((it) => part("role").replaceChildren("Logged in as ", h("b", {}, it.role)), () => {});
    if ("content" in outcome && !outcome.content.isConnected) patch(part("page"), [outcome.content]);
  }
  if (page.every) timer = setTimeout(refresh, page.every);
}

function show() {
  const page = current();
  patch(part("pages"), [...PAGES].map(([href, it]) => h("a", { href, "aria-current": it === page && "page" }, it.title)));
  [document.title, part("title").textContent, part("lead").textContent] = [`${page.title} · Hopgate`, page.title, page.lead];
  part("page").replaceChildren();
  refresh();
}

const root = document.documentElement.dataset;
root.theme = localStorage.getItem("theme") ?? "";
part("theme").onclick = () => {
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.theme = isDark ? "light" : "dark"));
  repaintCharts();
};
matchMedia("(prefers-color-scheme: dark)").onchange = repaintCharts;
addEventListener("hashchange", () => (show(), part("title").focus()));
addEventListener("changed", refresh);
document.addEventListener("visibilitychange", refresh);
show();
