// Runs and cancels statements. It reports what the server says has happened, or that this is not known.

import { Problem, Silence, call } from "./api.js";

/** @typedef {import("./api.js").Query} Query */
/** @typedef {Query & import("./api.js").Rows} Result */

export const MOST_ROWS = 1000;
const PATIENCE_MS = 120_000;

export const isLive = (/** @type {Query} */ it) => ["queued", "running"].includes(it.state);
const pause = (/** @type {number} */ ms) => new Promise((resume) => setTimeout(resume, ms));

/** Neither the statement's success nor its failure is known. */
export class Unknown extends Problem {
  constructor() {
    super({ detail: "It is not known whether the statement has run.", hint: "Look at its table, or at Queries, before you run it again." });
  }
}

/** Cancels a statement, and says how it has ended. @param {number} id */
export async function cancel(id) {
  await call("DELETE", `/queries/${id}?keep=true`);
  for (let tries = 0; tries < 50; tries++, await pause(100)) {
    /** @type {Query} */
    const query = await call("GET", `/queries/${id}`);
    if (!isLive(query)) return query.state === "cancelled" ? "The statement is cancelled." : `It was too late: the statement has ${query.state}.`;
  }
  return "The statement has been asked to stop, and has not yet.";
}

/**
 * Runs one statement of a script to its end. A lost connection is waited out, and the statement is never sent twice.
 * @param {string} sql
 * @param {{statement?: number, settings?: Record<string, string>, isCancelled?: () => boolean, onSilence?: (isSilent: boolean) => void}} [options]
 * @returns {Promise<Result>}
 */
export async function run(sql, { statement = 0, settings = {}, isCancelled = () => false, onSilence = () => {} } = {}) {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  /** @param {() => Promise<any>} request */
  const patiently = async (request) => {
    for (const began = Date.now(); Date.now() - began < PATIENCE_MS; await pause(500)) {
      const answer = await request().catch((error) => (error instanceof Silence ? error : Promise.reject(new Unknown())));
      onSilence(answer instanceof Silence);
      if (!(answer instanceof Silence)) return answer;
    }
    throw new Unknown();
  };
  const look = () => patiently(() => call("GET", `/keyed-queries/${key}`));
  const body = { sql, statement, settings, key, max_rows: MOST_ROWS };
  // Once the server is known to have the key, the request starts nothing new.
  const start = () => call("POST", "/queries", { body, seconds: 10 });
  /** @type {Query} */
  const first = await start().catch((error) => (error instanceof Silence ? look().then(start).catch(() => Promise.reject(new Unknown())) : Promise.reject(error)));
  let query = first;
  for (let ms = 10; isLive(query); ms = Math.min(2 * ms, 300)) {
    if (isCancelled()) await call("DELETE", `/queries/${query.id}?keep=true`, { seconds: 5 }).catch(() => {});
    await pause(ms);
    query = await look();
  }
  if (query.problem) throw Object.assign(new Problem(query.problem), { state: query.state });
  // A BIGINT or a DECIMAL keeps all its digits.
  const reviver = (/** @type {string} */ _, /** @type {unknown} */ value, /** @type {{source?: string} | undefined} */ context) =>
    typeof value === "number" && context?.source ? /** @type {any} */ (JSON).rawJSON(context.source) : value;
  const rows = query.tag ? { columns: [], rows: [], next_offset: null }
    : await patiently(() => call("GET", `/queries/${query.id}/rows`, { reviver, seconds: 30 }));
  call("DELETE", `/queries/${query.id}`).catch(() => {});
  return { ...query, ...rows, statements: first.statements, settings: first.settings };
}
