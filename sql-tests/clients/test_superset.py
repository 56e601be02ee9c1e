"""Starts Superset on loopback, gives it the same tables in Hopgate and in Postgres, and compares the data of its charts."""

import json
import math
import os
import random
import secrets
import socket
import subprocess
import time
from datetime import datetime, timedelta
from http.cookiejar import CookieJar
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

import psycopg

from common import same, servers, urls
from superset_charts import CHARTS, DATASETS

TABLES = """
    CREATE TABLE events (ts timestamp, site text, "User Id" bigint, shop int, amount numeric(10, 2), took float8,
        is_new boolean, details jsonb);
    CREATE TABLE shops (id int PRIMARY KEY, city text);
    INSERT INTO shops VALUES (0, 'Oslo'), (1, 'São Paulo'), (2, NULL)"""
PROJECTION = """CREATE PROJECTION hourly AS
    SELECT date_trunc('hour', ts), site, shop, COUNT(*), SUM(amount), COUNT(amount) FROM events GROUP BY 1, 2, 3"""
USED = "SELECT COUNT(*) FROM sys.queries WHERE reason = 'used'"


def fill(role, port):
    dice = random.Random(1)
    with psycopg.connect(user=role, port=port) as connection:
        connection.execute(TABLES)
        with connection.cursor().copy("COPY events FROM STDIN") as copy:
            for number in range(5000):
                at = datetime.fromisoformat("2023-11-20") + timedelta(seconds=number * 2500 + dice.randrange(2500))
                site = dice.choices(["a", "b", "it's", "50%", None], [9, 6, 4, 2, 1])[0]
                amount = dice.choice([None, dice.randrange(10_000) / 100, dice.randrange(100)])
                details = json.dumps({"os": dice.choice(["x", "y", None])})
                rest = (dice.randrange(4), amount, dice.randrange(4000) / 4, dice.random() < 0.3, details)
                copy.write_row((at, site, dice.randrange(300), *rest))


class Superset:
    def __enter__(self):
        home, password = Path("superset").absolute(), secrets.token_hex()
        home.mkdir()
        (home / "config.py").write_text(f"SECRET_KEY = '{secrets.token_hex(32)}'\nWTF_CSRF_ENABLED = False\n")
        variables = os.environ | {"SUPERSET_HOME": str(home), "SUPERSET_CONFIG_PATH": str(home / "config.py")}
        admin = "--username admin --firstname a --lastname a --email admin@example.com --password"
        for command in ["db upgrade", f"fab create-admin {admin} {password}", "init"]:
            done = subprocess.run(["superset", *command.split()], env=variables, capture_output=True, check=False)
            assert done.returncode == 0, done.stderr.decode()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with (home / "log").open("w") as log:
            command = ["superset", "run", "-h", "127.0.0.1", "-p", str(port)]
            self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        self.root, self.headers = f"http://127.0.0.1:{port}/api/v1/", {"Content-Type": "application/json"}
        self.opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()))
        login = {"username": "admin", "password": password, "provider": "db"}
        for _ in range(600):
            try:
                self.headers["Authorization"] = f"Bearer {self.post('security/login', login)['access_token']}"
                return self
            except URLError:
                time.sleep(0.5)
        self.process.kill()
        raise AssertionError((home / "log").read_text())

    def __exit__(self, *_):
        self.process.kill()

    def post(self, route, body, method="POST"):
        request = Request(self.root + route, json.dumps(body).encode(), self.headers, method=method)
        try:
            return json.load(self.opener.open(request))
        except HTTPError as error:
            raise AssertionError(f"{route} {body}: {error.read().decode()}") from None

    def datasets(self, name, url):
        database = self.post("database/", {"database_name": name, "sqlalchemy_uri": url})["id"]
        bodies = [{"table_name": table} | ({"sql": sql} if sql else {}) for table, sql in DATASETS.items()]
        return {
            it["table_name"]: self.post("dataset/", it | {"database": database, "schema": "public"})["id"]
            for it in bodies
        }

    def chart(self, dataset, query):
        result = self.post("chart/data", {"datasource": {"id": dataset, "type": "table"}, "queries": [query]})[
            "result"
        ][0]
        rows = [list(row.values()) for row in result["data"]]
        return (
            (result["colnames"], result["coltypes"]),
            rows if query.get("orderby") else sorted(rows, key=repr),
            result["query"],
        )


def is_close(ours, theirs):
    return (
        ours == theirs
        or isinstance(ours, float)
        and isinstance(theirs, float)
        and math.isclose(ours, theirs, rel_tol=1e-12)
    )


for server in servers():
    fill(*server)
with psycopg.connect(autocommit=True) as hopgate, Superset() as superset:
    hopgate.execute(f"{PROJECTION}; ALTER PROJECTION hourly REFRESH")
    own_url, other_url = urls("postgresql+psycopg2")
    other = superset.datasets("postgres", other_url)
    judged = {title: superset.chart(other[dataset], query) for title, (dataset, query) in CHARTS.items()}
    # In SQLite, Superset cannot keep two datasets of one name.
    for dataset in other.values():
        superset.post(f"dataset/{dataset}", {}, "DELETE")
    own = superset.datasets("hopgate", own_url)
    for enabled in ["false", "true"]:
        used_before = hopgate.execute(USED).fetchone()[0]
        hopgate.execute("CREATE ROLE IF NOT EXISTS test LOGIN SUPERUSER")
        hopgate.execute(f"ALTER ROLE test SET 'table.optimizer.materialization-enabled' = '{enabled}'")
        for title, (dataset, query) in CHARTS.items():
            (columns, rows, sql), (wanted_columns, wanted, _) = superset.chart(own[dataset], query), judged[title]
            same((title, columns, len(rows)), (title, wanted_columns, len(wanted)))
            assert rows, f"{title} is empty"
            for row, wanted_row in zip(rows, wanted, strict=True):
                assert all(map(is_close, row, wanted_row)), f"{title}: {row} is not {wanted_row}\n{sql}"
        used = hopgate.execute(USED).fetchone()[0] - used_before
        assert used >= 15 if enabled == "true" else used == 1, f"{used} queries used the projection"
