// The REST API, whose types /openapi.json has in full.

/**
 * @typedef {{name: string, schema_name: string, source: string?, state: string, watermark: string?, lag_seconds: number?,
 *   max_lag_seconds: number?, hits: number, misses: number, seconds_saved: number?, upkeep_seconds: number,
 *   backfilled: number?, bytes: number, error: string?, slice: string?, sql: string}} Projection
 * @typedef {{id: number, role: string, sql: string, state: string, started_at: string, duration_ms: number, rows: number,
 *   projection: string?, reason: string?, error: string?, notices?: string[], problem?: {detail: string, hint?: string}?}} Query
 * @typedef {{columns: {name: string, type: string}[], rows: unknown[][], next_offset: number?}} Rows
 */

export class Problem extends Error {
  /** @param {{detail: string, hint?: string}} problem */
  constructor({ detail, hint }) {
    super(detail);
    this.hint = hint;
  }
}

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @param {(key: string, value: unknown, context?: {source?: string}) => unknown} [reviver]
 * @returns {Promise<any>}
 */
export async function call(method, path, body, reviver) {
  const request = { method, headers: { "content-type": "application/json" }, body: body && JSON.stringify(body) };
  const response = await fetch(`${location.origin}/api/v1${path}`, request).catch(() => {
    throw new Problem({ detail: "The server does not answer.", hint: "Check that it runs. This page keeps trying." });
  });
  const text = await response.text();
  if (response.ok) return text && JSON.parse(text, reviver);
  const isProblem = response.headers.get("content-type")?.includes("problem+json");
  throw new Problem(isProblem ? JSON.parse(text) : { detail: `${response.status} ${response.statusText}` });
}

/**
 * Runs a statement to its end. `onStart` is given its id.
 * @param {string} sql
 * @param {Record<string, string>} [settings]
 * @param {(id: number) => void} [onStart]
 * @returns {Promise<Query & Rows>}
 */
export async function run(sql, settings = {}, onStart = () => {}) {
  /** @type {Query} */
  let query = await call("POST", "/queries", { sql, settings });
  onStart(query.id);
  for (let pause = 10; ["queued", "running"].includes(query.state); pause = Math.min(2 * pause, 500)) {
    await new Promise((resume) => setTimeout(resume, pause));
    query = await call("GET", `/queries/${query.id}`);
  }
  if (query.problem) throw new Problem(query.problem);
  // A BIGINT or a DECIMAL keeps all its digits.
  const rows = await call("GET", `/queries/${query.id}/rows`, undefined, (_, value, context) =>
    typeof value === "number" && context?.source ? /** @type {any} */ (JSON).rawJSON(context.source) : value,
  );
  await call("DELETE", `/queries/${query.id}`);
  return { ...query, ...rows };
}

/** As SQL spells a name. @param {string} name */
export const quote = (name) => `"${name.replaceAll('"', '""')}"`;
