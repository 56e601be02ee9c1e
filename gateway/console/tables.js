// The page of tables.

import { call } from "./api.js";
import { bytes, count, empty, h, table } from "./dom.js";

/**
 * @typedef {{schema_name: string, name: string, connector: string, bytes: number?, rows: number?, files: number?, owner: string,
 *   daily_rows: number?, complete_through: string?}} Table
 */

/** @param {Table} it */
const saving = ({ rows, daily_rows: whole, complete_through: day }) =>
  whole && rows ? [h("span.badge.good", {}, `${count(whole / rows)}× fewer rows`), h("span.faint", {}, ` than the ${count(whole)} of whole days${day ? `, through ${day}` : ""}`)] : null;

export async function tables() {
  /** @type {Table[]} */
  const all = await call("GET", "/tables");
  if (!all.length) return empty("No tables", "Run CREATE TABLE in the ", h("a", { href: "#editor" }, "SQL editor"), ", or ask an owner to grant you SELECT.");
  const known = (/** @type {number?} */ value) => (value === null ? "–" : count(value));
  const rows = all.map((it) => ({
    cells: [h("b", {}, `${it.schema_name}.${it.name}`), it.daily_rows === null ? it.connector : "zipper", known(it.rows), bytes(it.bytes), known(it.files), saving(it), it.owner],
  }));
  return table("Tables", [["Table"], ["Kind"], ["Stored rows", "number"], ["Size", "number"], ["Files", "number"], ["Saving"], ["Owner"]], rows);
}
