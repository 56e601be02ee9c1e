// node-postgres, which sends parameters as text of no declared type. The PG* variables name a server with the fixture.
'use strict';

process.env.TZ = 'UTC'; // The driver reads dates and wall times in the local zone.

const assert = require('node:assert/strict');
const fs = require('node:fs');
const { Client, Pool } = require('pg');

const TLS = { ssl: { ca: fs.readFileSync(process.env.PGSSLROOTCERT), host: process.env.PGHOST } };
const AWKWARD = 'it\'s "a", {b}\\\t\n; -- é🙂';
const ENDLESS = 'WITH n AS (SELECT unnest(range(10000)) AS i) SELECT MAX(a.i + d.i) FROM n a, (SELECT b.i + c.i AS i FROM n b, n c) d';
const RUNNING = "SELECT COUNT(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'WITH n AS%'";
const NUMBERS = 'SELECT n FROM numbers ORDER BY n';

async function connect(options) {
  const client = new Client({ ...TLS, ...options });
  await client.connect();
  return client;
}

async function column(client, text, values) {
  return (await client.query({ text, values, rowMode: 'array' })).rows.map((row) => row[0]);
}

async function login(client) {
  assert.deepEqual(await column(client, 'SELECT pg_backend_pid()'), [client.processID]);
  await assert.rejects(connect({ password: 'wrong' }), { code: '28P01' });
}

async function types(client) {
  const full = [
    -128, 32767, 1, '-9223372036854775808', 1.5, 0.1, '-123456789.012', true, AWKWARD, Buffer.from([0, 255, 92, 39]),
    new Date('2022-08-01'), '23:59:58', new Date('2022-08-01T11:00:00.123Z'), new Date('2022-08-01T11:00:00.456Z'),
    [1, null, -3], [AWKWARD, null, 'NULL', '', ' '], { x: 1, y: AWKWARD }, { k: 1.5, 'a "b"': null },
  ];
  const sparse = [
    0, 0, 2, '0', -Infinity, NaN, '0.000', false, '', Buffer.alloc(0),
    new Date('1969-12-31'), '00:00:00', new Date(-1), new Date(-1), [], [], { x: null, y: null }, {},
  ];
  const nulls = full.map((_, index) => (index === 2 ? 3 : null));
  await client.query("SET TIME ZONE 'Asia/Kolkata'");
  const text = `INSERT INTO kinds VALUES (${full.map((_, index) => `$${index + 1}`)})`;
  for (const values of [full, sparse, nulls]) {
    assert.equal((await client.query({ name: 'insert', text, values })).rowCount, 1);
  }

  const read = { text: 'SELECT * FROM kinds ORDER BY c', rowMode: 'array' };
  for (const query of [read, { ...read, name: 'read' }]) {
    const { rows, fields } = await client.query(query);
    assert.deepEqual(rows, [full, sparse, nulls]);
    assert.deepEqual(
      fields.map((field) => field.dataTypeID),
      [21, 21, 23, 20, 700, 701, 1700, 16, 25, 17, 1082, 1083, 1114, 1184, 1007, 1009, 114, 114],
    );
  }
  const unparsed = { text: 'SELECT n, o FROM kinds WHERE c = 1', types: { getTypeParser: () => String } };
  assert.deepEqual((await client.query(unparsed)).rows, [{ n: '2022-08-01 16:30:00.456+05:30', o: '{1,NULL,-3}' }]);
  const binary = { text: 'SELECT c, h FROM kinds WHERE c = $1', values: [1], binary: true };
  assert.deepEqual((await client.query(binary)).rows, [{ c: 1, h: true }]);

  assert.deepEqual(await column(client, 'SELECT id FROM shop.orders WHERE id = ANY($1)', [[2, 3]]), ['2']);
  assert.deepEqual(await column(client, 'SELECT id FROM shop.orders WHERE id = ANY($1::int8[])', [[]]), []);
  assert.deepEqual(await column(client, 'SELECT id FROM shop.orders WHERE site = ANY($1)', [['eu', AWKWARD]]), ['1']);
}

async function transactions(client, other) {
  const insert = (n) => client.query('INSERT INTO numbers VALUES ($1)', [n]);
  await client.query('BEGIN');
  await insert(1);
  await client.query('SAVEPOINT s');
  await insert(2);
  await assert.rejects(client.query('SELECT * FROM nowhere'), { code: '42P01' });
  await assert.rejects(insert(3), { code: '25P02' });
  await client.query('ROLLBACK TO SAVEPOINT s');
  assert.deepEqual(await column(client, NUMBERS), ['1']);
  assert.deepEqual(await column(other, NUMBERS), []);
  await client.query('COMMIT');

  const results = await client.query('BEGIN; INSERT INTO numbers VALUES (4); ROLLBACK');
  assert.deepEqual(results.map((result) => result.command), ['BEGIN', 'INSERT', 'ROLLBACK']);
  assert.deepEqual(await column(other, NUMBERS), ['1']);
}

async function fetchSize(client) {
  const text = 'SELECT i FROM (SELECT unnest(range(1000)) AS i) t ORDER BY i';
  const { rows } = await client.query({ text, rows: 300 });
  assert.deepEqual(rows, Array.from({ length: 1000 }, (_, i) => ({ i: String(i) })));
}

async function cancel(client, other) {
  let done = false;
  const query = assert.rejects(client.query(ENDLESS).finally(() => (done = true)), { code: '57014' });
  while (!done && (await column(other, RUNNING))[0] === '0');
  assert.deepEqual(await column(other, 'SELECT pg_cancel_backend($1)', [client.processID]), [true]);
  await query;
  assert.deepEqual(await column(client, 'SELECT 1'), [1]);
}

async function pool() {
  const connections = new Pool({ ...TLS, max: 3, application_name: 'pooled' });
  const count = (n) => column(connections, 'SELECT COUNT(*) FROM shop.orders WHERE id <= $1', [n]);
  assert.deepEqual((await Promise.all([0, 1, 2, 3, 4, 5].map(count))).flat(), ['0', '1', '2', '2', '2', '2']);
  assert.deepEqual(await column(connections, "SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = 'pooled'"), ['3']);
  await connections.end();
}

async function main() {
  for (const check of [login, types, transactions, fetchSize, cancel, pool]) {
    const clients = [await connect(), await connect()];
    await check(...clients);
    await Promise.all(clients.map((client) => client.end()));
  }
}

process.exitCode = 1; // Node also exits when it is left with only a promise that never settles.
main().then(() => (process.exitCode = 0));
