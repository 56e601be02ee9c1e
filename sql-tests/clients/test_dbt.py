"""Builds the project in `dbt/` on Hopgate and on Postgres, changes its seeds, builds it again, and compares all rows."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg

from common import same, servers

# These are the times of the run, or are made from them.
VARYING = {("order_history", name) for name in ["dbt_scd_id", "dbt_updated_at", "dbt_valid_from", "dbt_valid_to"]}
RELATIONS = """SELECT relname, relkind::text, obj_description(c.oid, 'pg_class') FROM pg_class c
    JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = 'shop' AND relkind IN ('r', 'v', 'm')"""


def contents(connection):
    found = {"runs": connection.execute("SELECT * FROM shop_runs ORDER BY id").fetchall()}
    for name, kind, comment in connection.execute(RELATIONS).fetchall():
        cursor = connection.execute(f"SELECT * FROM shop.{name}")
        columns = [column.name for column in cursor.description]
        varies = [(name, column) in VARYING for column in columns]
        rows = [[value is None if odd else value for value, odd in zip(row, varies, strict=True)] for row in cursor]
        found[name] = (kind, comment, columns, sorted(rows, key=repr))
    return found


def replace(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def build_twice(server):
    role, port = server
    project = Path(shutil.copytree(Path(__file__).parent / "dbt", f"dbt-{role}"))
    variables = os.environ | {"PGUSER": role, "PGPORT": port, "DO_NOT_TRACK": "1"}

    def dbt(*arguments):
        done = subprocess.run(
            ["dbt", *arguments], cwd=project, env=variables, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, f"{role}: {done.stdout}{done.stderr}"

    with psycopg.connect(user=role, port=port, autocommit=True, prepare_threshold=None) as connection:
        connection.execute("CREATE ROLE reporter")
        dbt("build")
        first = contents(connection)
        replace(project / "seeds/raw_customers.csv", "DE,false,2024-01-02", "FR,true,2024-02-02")
        replace(project / "seeds/raw_orders.csv", "4,3,2024-01-06,,open", "5,3,2024-01-07,8,open")
        replace(project / "seeds/raw_orders.csv", "100,paid", "100,returned")
        dbt("build", "--vars", "second: true")
        dbt("docs", "generate")
        documented = sorted(json.loads((project / "target/catalog.json").read_text())["nodes"])
        return first, contents(connection), {"documented": documented}


with ThreadPoolExecutor() as threads:
    ours, theirs = threads.map(build_twice, servers())
for own, wanted in zip(ours, theirs, strict=True):
    same(sorted(own), sorted(wanted))
    for name in wanted:
        same((name, own[name]), (name, wanted[name]))
same(len(ours[1]["customer_history"][3]), 4)
same(ours[1]["by_country"][0], "m")
