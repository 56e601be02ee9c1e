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
  await shoot("create");
  await press("Create", dialog);
  const card = page.getByRole("region", { name: "bili.by_hour" });
  await sees("running", card);
  await run(QUERY, "Answered from bili.by_hour");
  await sees("24 rows");
  await shoot("table");
  await press("Chart");
  assert.equal(await page.locator("polyline").count(), 2);
  await shoot("chart");
  await go("Projections");
  await sees(/^Hits1$/, card);
  await sees(/^Time saved-?[\d.]+ m?s$/, card);
  await shoot("projections");

  await press("Suspend", card);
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
  await press("Create");
  await sees("Nothing to advise");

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
  await shoot("queries");
  await press("Cancel", page.getByRole("table"));
  await sees("cancelled", page.getByRole("table"));
  await go("Jobs");
  await sees(/rows, [\d.,]+\/s/, page.getByRole("group", { name: "Operators" }));
  await shoot("jobs");
  await go("Tables");
  await sees("× fewer rows");
  await shoot("tables");

  await page.route("**/api/**", (route) => route.abort());
  await go("Jobs");
  await sees("The server does not answer");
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
