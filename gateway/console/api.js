// The REST API, whose types /openapi.json has in full.

/**
 * @typedef {{name: string, schema_name: string, source: string?, state: string, watermark: string?, lag_seconds: number?,
 *   max_lag_seconds: number?, hits: number, misses: number, seconds_saved: number?, upkeep_seconds: number,
 *   backfilled: number?, bytes: number, error: string?, slice: string?, sql: string, automatic: boolean}} Projection
 * @typedef {{id: number, role: string, sql: string, state: string, started_at: string, duration_ms: number, rows: number,
 *   projection: string?, reason: string?, error: string?, notices?: string[], problem?: {detail: string, hint?: string}?,
 *   tag?: string?, is_cut?: boolean, statements?: number, settings?: Record<string, string>}} Query
 * @typedef {{role: string, is_superuser: boolean, time_zone: string, creates_in: string[], manages: [string, string][]}} Identity
 * @typedef {{columns: {name: string, type: string}[], rows: unknown[][], next_offset: number?}} Rows
 */

export class Problem extends Error {
  /** @param {{detail: string, hint?: string}} problem */
  constructor({ detail, hint }) {
    super(detail);
    this.hint = hint;
  }
}

/** The server has not answered, so whether it got the request is not known. */
export class Silence extends Problem {
  constructor() {
    super({ detail: "The server does not answer.", hint: "Check that it runs." });
  }
}

/**
 * @param {string} method
 * @param {string} path
 * @param {{body?: object, seconds?: number, reviver?: (key: string, value: unknown, context?: {source?: string}) => unknown}} [options]
 * @returns {Promise<any>}
 */
export async function call(method, path, { body, seconds = method === "GET" ? 5 : 60, reviver } = {}) {
  const headers = { "content-type": "application/json" };
  const request = { method, headers, body: body && JSON.stringify(body), signal: AbortSignal.timeout(1000 * seconds) };
  const silence = () => Promise.reject(new Silence());
  const response = await fetch(`${location.origin}/api/v1${path}`, request).catch(silence);
  const text = await response.text().catch(silence);
  if (response.ok) return text && JSON.parse(text, reviver);
  const isProblem = response.headers.get("content-type")?.includes("problem+json");
  if (!isProblem && response.status >= 502) throw new Silence();
  throw new Problem(isProblem ? JSON.parse(text) : { detail: `${response.status} ${response.statusText}` });
}

/** @returns {Promise<Identity>} */
export const identity = () => call("GET", "/me");

/** As SQL spells a name. @param {string} name */
export const quote = (name) => `"${name.replaceAll('"', '""')}"`;
