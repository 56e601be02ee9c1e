// Drives the console in headless Chromium, against the demo. With SCREENSHOTS, each page is saved there in both themes.

const assert = require("node:assert");
const { chromium } = require("playwright-core");

const [origin, executablePath] = process.argv.slice(2);
const NASTY = `<img src=x onerror="document.title='owned'">`;
const QUERY = `SELECT FLOOR(ts TO HOUR) AS hour, MAX(f2) AS highest, AVG(f2) AS mean
FROM bili.dwd_data_example WHERE f1 = 7 GROUP BY 1 ORDER BY 1`;

async function drive(page) {
  const go = (name) => page.getByRole("navigation").getByRole("link", { name }).press("Enter");
  const press = (name, within = page) => within.getByRole("button", { name, exact: true }).first().press("Enter");
  const sees = (text, within = page) => within.getByText(text).first().waitFor();
  const [dialog, decision] = [page.getByRole("dialog"), page.getByLabel("Rewrite decision")];
  const run = async (sql, expected) => {
    await go("SQL");
    await page.getByRole("button", { name: "Run", exact: true }).waitFor();
    await page.getByRole("textbox", { name: "SQL" }).fill(sql);
    await page.keyboard.press("Control+Enter");
    await sees(expected);
  };
  const shoot = async (name) => {
    for (const colorScheme of process.env.SCREENSHOTS ? ["dark", "light"] : []) {
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${colorScheme}.png` });
    }
  };

  await page.goto(origin);
  await go("Advice");
  await sees("Nothing to advise");
  await run(QUERY, "Answered from the table");
  await sees("missing aggregate", decision);

  await go("Projections");
  await press("New projection");
  await dialog.getByLabel("Name").fill("bili.by_hour");
  await dialog.getByLabel("Query", { exact: true }).fill("SELECT f1 FROM bili.dwd_data_example");
  await press("Create", dialog);
  await sees("it has no aggregate", dialog);
  await dialog.getByLabel("Query", { exact: true }).fill("SELECT FLOOR(ts TO HOUR), f1, MAX(f2), AVG(f2) FROM bili.dwd_data_example GROUP BY 1, 2");
  await dialog.getByRole("spinbutton").fill("30");
  await shoot("create");
  await press("Create", dialog);
  const card = page.getByRole("region", { name: "bili.by_hour" });
  await sees("running", card);
  await run("SELECT max_lag_seconds || ' seconds' FROM sys.projections WHERE name = 'by_hour'", "1800 seconds");
  await run("ALTER PROJECTION bili.by_hour SET ('max-lag' = '30')", "needs a unit");
  await run(QUERY, "Answered from bili.by_hour");
  await sees("24 rows");
  await shoot("table");
  await press("Chart");
  const [chart, legend] = [page.getByRole("figure"), () => page.locator(".u-series th").allTextContents()];
  assert.deepEqual(await legend(), ["hour", "highest", "mean"]);
  await shoot("chart");
  await go("Projections");
  await sees(/^Hits1$/, card);
  await sees(/^Time saved-?[\d.]+ m?s$/, card);
  await shoot("projections");

  await page.getByRole("region", { name: "bili.by_hour" }).getByRole("button", { name: "Suspend" }).click();
  await sees("suspended", card);
  // The second click of a slow double click lands on Resume.
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
  await page.waitForResponse("**/projections");
  await sees("suspended", card);
  assert.equal(await page.evaluate(() => document.activeElement.textContent), "Resume", "a refresh keeps the focus");
  await page.keyboard.press("Enter");
  await sees("running", card);
  for (const verb of ["Rebuild", "Drop"]) {
    await press(verb, card);
    await press(verb, dialog);
    await dialog.waitFor({ state: "detached" });
  }
  await card.waitFor({ state: "detached" });

  await go("Advice");
  await sees("CREATE PROJECTION bili.dwd_data_example_advised_1");
  await shoot("advice");
  await page.getByRole("button", { name: "Create" }).dblclick({ delay: 200 });
  await sees("Nothing to advise");
  await run("SELECT COUNT(*) || ' advised' FROM sys.queries WHERE sql LIKE 'CREATE PROJECTION%advised%'", "1 advised");

  // A number can be a key, and times are those of the table in any zone and as text.
  const tooltip = async () => (await chart.locator(".u-over").hover({ position: { x: 1, y: 50 } }), await sees(/^20\d\d/, page.locator(".u-value")), page.locator(".u-value").allTextContents());
  await run("SELECT date_trunc('hour', ts), COUNT(*), f1 FROM bili.dwd_data_example WHERE f1 BETWEEN 1 AND 3 GROUP BY 1, 3", "72 rows");
  await press("Chart");
  assert.deepEqual((await legend()).slice(1), ["f1 = 1", "f1 = 2", "f1 = 3"]);
  await shoot("keys");
  await page.getByRole("group", { name: "Keys" }).getByLabel("f1").uncheck();
  await sees("Several rows have the same time");
  const times = "FROM (VALUES (TIMESTAMPTZ '2024-03-09 16:00:00+00', 9007199254740993), ('2024-03-12 16:00:00+00', 1)) AS v (t, n)";
  for (const [time, shown] of [["t", "2024-03-10T00:00:00+08:00"], ["to_char(t, 'YYYY-MM-DD HH24')", "2024-03-10 00"], ["t::date", "2024-03-10"]]) {
    await run(`SET TIME ZONE 'Asia/Shanghai'; SELECT ${time} AS at, n ${times}`, new RegExp(`^${shown.replace("+", "\\+")}$`));
    await press("Chart");
    assert.deepEqual(await tooltip(), [shown, "9007199254740993"]);
    assert.equal(await chart.evaluate((it) => new Date(1000 * it.spec.times[0]).toISOString()), "2024-03-10T00:00:00.000Z");
  }
  await shoot("days");

  await run("CREATE TABLE notes (n INT); INSERT INTO notes VALUES (1), (2); DELETE FROM notes; SELECT nothing; DROP TABLE notes", "was not run");
  for (const words of ["INSERT: 2 rows", "DELETE: 2 rows", "The 3 statements before it took effect"]) await sees(words);
  await shoot("script");
  await run("INSERT INTO notes VALUES (3); BEGIN", "needs a connection");
  await run("CREATE TEMP TABLE notes (n INT); DROP TABLE notes", "share no connection");
  await run("SELECT * FROM bili.dwd_data_example a, bili.dwd_data_example b", "The first 1,000 rows");
  await run("SELECT 'a   b'", "1 row");
  assert.equal(await page.getByRole("cell").evaluate((it) => it.innerText), "a   b");
  await page.reload();
  assert.equal(await page.getByRole("textbox", { name: "SQL" }).inputValue(), "SELECT 'a   b'");
  await sees("Logged in as admin");

  await page.getByRole("textbox", { name: "SQL" }).fill("INSERT INTO notes VALUES (4)");
  await page.getByRole("button", { name: "Run", exact: true }).dblclick({ delay: 300 });
  await sees("INSERT: 1 row");
  // The statement arrives and commits, but its answer is held up until Cancel has been pressed.
  await page.route("**/queries", async (route) => {
    const response = await route.fetch();
    await page.waitForTimeout(1500);
    await press("Cancel");
    await route.fulfill({ response });
  }, { times: 1 });
  await run("INSERT INTO notes VALUES (5)", "too late to cancel");
  // The network is cut as the statement arrives.
  await page.route("**/keyed-queries/*", (route) => route.abort(), { times: 3 });
  await page.route("**/queries", (route) => route.fetch().then(() => route.abort()), { times: 1 });
  await run("INSERT INTO notes VALUES (6)", "Waiting to learn the outcome");
  await sees("INSERT: 1 row");
  await page.route("**/queries", (route) => route.abort(), { times: 1 });
  await run("INSERT INTO notes VALUES (7)", "It is not known whether");
  await run("SELECT string_agg(n::text, '+' ORDER BY n) FROM notes", /^4\+5\+6$/);

  await run("SELECT nothing", "does not exist");
  await run(`SELECT 9007199254740993 AS "${NASTY.replaceAll('"', '""')}", '<b>' || 'bold'`, "<b>bold");
  await sees("9007199254740993", page.getByRole("table"));
  await sees(NASTY, page.getByRole("table"));
  await run("SELECT ARRAY[1, 2], MAP['n', 9007199254740993]", '{"n":9007199254740993}');
  await sees("[1,2]", page.getByRole("table"));
  await run(`SELECT /*+ OPTIONS('table.optimizer.materialization-enabled'='false') */ MAX(f1) FROM bili.dwd_data_example`, "Answered from the table");
  await sees("disabled", decision);
  await run(`CREATE PROJECTION "${NASTY.replaceAll('"', '""')}/?#" AS SELECT COUNT(*) FROM bili.users`, "Done");
  await go("Projections");
  await press("Suspend", page.getByRole("region", { name: NASTY }));
  await sees("suspended");
  assert.equal(await page.locator("img").count(), 0);

  await run("SELECT COUNT(*) FROM bili.dwd_data_example a, bili.dwd_data_example b, bili.users WHERE a.f2 + b.f2 = id", "Running…");
  await go("Queries");
  await sees("bili.by_hour");
  await sees("<img src=x", page.getByRole("table"));
  assert.equal(await page.getByRole("table").getByText(/^COPY/).count(), 0);
  await shoot("queries");
  await page.getByLabel("Search").fill("BILI.USERS where a.f2");
  await sees(/^1 of [\d,]+$/);
  await press("Cancel", page.getByRole("table"));
  await sees("cancelled", page.getByRole("table"));
  await go("Jobs");
  await sees(/rows, [\d.,]+\/s/, page.getByRole("group", { name: "Operators" }));
  await shoot("jobs");
  await go("Tables");
  await sees("× fewer rows");
  await shoot("tables");

  await run("ALTER TABLE bili.dwd_data_example SET ('projections.auto' = 'true');" + "SELECT MIN(f2) FROM bili.dwd_data_example;".repeat(3) + "SELECT 'asked'", /^asked$/);
  await go("Projections");
  await sees(/^automatic$/);
  await go("Advice");
  await sees("3 queries took", page.getByRole("region", { name: "Automatic decisions" }));
  await shoot("decisions");

  await run("CREATE ROLE reader LOGIN; GRANT SELECT ON SCHEMA bili TO reader", "GRANT");
  await page.setExtraHTTPHeaders({ authorization: `Basic ${btoa("reader:")}` });
  await go("Projections");
  await page.reload();
  await sees("Logged in as reader");
  await sees("running");
  assert.equal(await page.getByRole("main").getByRole("button").count(), 0);

  // A server that hangs.
  await page.route("**/api/**", () => {});
  await sees("The server does not answer");
  assert.equal(await page.getByText("running").count(), 0);
}

(async () => {
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  try {
    const [page, faults] = [await browser.newPage({ viewport: { width: 1360, height: 860 } }), []];
    page.setDefaultTimeout(90_000);
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
    page.on("request", (request) => request.url().startsWith(origin) || faults.push(request.url()));
    await drive(page).finally(() => assert.deepEqual(faults, []));
  } finally {
    await browser.close();
  }
})();
