"""The datasets and the charts of `test_superset.py`, as Superset's own pages would ask for them."""

HINT = "/*+ OPTIONS('table.optimizer.materialization-enabled' = 'true') */"
DATASETS = {
    "events": None,
    "sales": "SELECT e.*, s.city FROM events e LEFT JOIN shops s ON s.id = e.shop",
    "hinted": f"SELECT {HINT} site, SUM(amount) AS total FROM events GROUP BY site",
    "filled": """SELECT hour, COALESCE(n, 0) AS n
        FROM generate_series(TIMESTAMP '2023-11-19', TIMESTAMP '2023-11-21', INTERVAL '1 hour') AS g (hour)
        LEFT JOIN (SELECT date_trunc('hour', ts) AS hour, COUNT(*) AS n FROM events GROUP BY 1) c USING (hour)""",
}


def metric(aggregate, column):
    return {"expressionType": "SIMPLE", "aggregate": aggregate, "column": {"column_name": column}, "label": aggregate}


def written(sql, label="value"):
    return {"expressionType": "SQL", "sqlExpression": sql, "label": label}


def axis(grain, column="ts"):
    return written(column, column) | {"columnType": "BASE_AXIS", "timeGrain": grain}


def where(column, operator, value=None):
    return {"col": column, "op": operator, "val": value}


def chart(columns, metrics, *filters, dataset="events", **more):
    return dataset, {"columns": columns, "metrics": metrics, "filters": list(filters)} | more


TOTAL, USERS = metric("SUM", "amount"), metric("COUNT_DISTINCT", "User Id")
JANUARY = where("ts", "TEMPORAL_RANGE", "2024-01-01 : 2024-02-01")
ONE_DAY = where("ts", "TEMPORAL_RANGE", "2024-01-10T06:30:00 : 2024-01-11")
PIVOT = {"index": ["ts"], "columns": ["site"], "aggregates": {"SUM": {"operator": "mean"}}}

CHARTS = {
    "a big number": chart([], ["count"]),
    **{f"a line by {grain}": chart([axis(grain)], [TOTAL, "count"]) for grain in ["P1D", "P1W", "P1M", "P3M", "P1Y"]},
    **{
        f"a day by {grain}": chart([axis(grain)], ["count"], ONE_DAY)
        for grain in ["PT1S", "PT30S", "PT5M", "PT30M", "PT1H"]
    },
    "a pie": chart(["site"], [TOTAL], orderby=[[TOTAL, False]]),
    "a heat map": chart(["site", "shop"], [metric("AVG", "amount")], JANUARY),
    "the top series": chart(
        [axis("P1W"), "site"], [TOTAL], series_columns=["site"], series_limit=2, series_limit_metric=TOTAL
    ),
    "a pivoted area": chart(
        [axis("P1M"), "site"],
        [TOTAL],
        where("site", "IS NOT NULL"),
        post_processing=[{"operation": "pivot", "options": PIVOT}, {"operation": "flatten"}],
    ),
    "against the month before": chart([axis("P1D")], ["count"], JANUARY, time_offsets=["1 month ago"]),
    "daily users": chart([axis("P1D")], [USERS], JANUARY),
    "extremes": chart(["is_new"], [metric("MIN", "took"), metric("MAX", "ts")]),
    "a list of values": chart(["shop"], ["count"], where("site", "IN", ["it's", "50%", None])),
    "all but some": chart(["site"], [TOTAL], where("shop", "NOT IN", [0, 3]), where("is_new", "IS TRUE")),
    "a pattern": chart(["site"], ["count"], where("site", "ILIKE", "%'S"), where("took", ">=", 10.5)),
    "having": chart(["User Id"], ["count"], extras={"having": "COUNT(*) > 22", "where": "amount IS NOT NULL"}),
    "raw rows": chart(["ts", "site", "amount", "is_new"], None, orderby=[["ts", False]], row_limit=20, row_offset=5),
    "a filter's values": chart(["site"], [], orderby=[["site", True]]),
    "a share": chart([axis("P1M")], [written("SUM(CASE WHEN site = 'a' THEN amount END) / NULLIF(SUM(amount), 0)")]),
    "a rate": chart(["shop"], [written("100.0 * COUNT(*) FILTER (WHERE is_new) / COUNT(*)")]),
    "percentiles": chart(
        ["site"], [written("PERCENTILE_CONT(0.95) WITHIN GROUP (ORDER BY took)"), written("STDDEV(took)", "spread")]
    ),
    "a histogram": chart([written("WIDTH_BUCKET(took, 0, 1000, 10)", "bin")], ["count"]),
    "weekdays": chart(
        [written("TO_CHAR(ts, 'Dy')", "day"), written("EXTRACT(HOUR FROM ts)::int / 6", "shift")], ["count"]
    ),
    "a key from JSON": chart([written("details ->> 'os'", "os")], [TOTAL]),
    "a running total": chart([axis("P1M")], [written("SUM(COUNT(*)) OVER (ORDER BY MIN(ts))")]),
    "another zone": chart(
        [written("(ts AT TIME ZONE 'UTC' AT TIME ZONE 'Asia/Tokyo')::date", "day")], ["count"], JANUARY
    ),
    "a join": chart([axis("P1M"), "city"], [TOTAL], dataset="sales"),
    "a hinted dataset": chart(["site"], [metric("MAX", "total")], dataset="hinted"),
    "filled gaps": chart([axis("PT1H", "hour")], [metric("SUM", "n")], dataset="filled"),
}
