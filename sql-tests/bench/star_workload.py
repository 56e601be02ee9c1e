"""An SSB-like star: the tables and queries that the Star Schema Benchmark describes, with rows of our own making."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

REGIONS = ["AFRICA", "AMERICA", "ASIA", "EUROPE", "MIDDLE EAST"]
DAYS_WITH_ORDERS = 2406


def draw(salt: int, count: int, seed: str = "i") -> str:
    """DuckDB's SQL for a number below `count`, which the seed decides."""
    return f"(hash({seed} * 16 + {salt}) % {count})::INT"


def party(prefix: str, salt: int) -> str:
    """A customer or a supplier, in one of 250 cities of 25 nations of 5 regions."""
    place = draw(salt, 250, "(i + shift)")
    return f"""i::INT, '{prefix}#' || i, md5(i::TEXT), 'CITY ' || {place}, 'NATION ' || {place} // 10,
        {REGIONS}[1 + {place} // 50], (1000000000 + {draw(salt + 1, 999999999, "(i + touch)")})::TEXT"""


@dataclass(frozen=True)
class StarTable:
    name: str
    columns: str
    rows: Callable[[float], int]
    # DuckDB's select list for row `i`. Another `shift` changes what queries group by, and another `touch` the rest.
    values: str

    @property
    def key(self) -> str:
        return self.columns.split()[0]

    def select(self, numbers: str, scale: float, shift: int = 0, touch: int = 0) -> str:
        """The rows whose numbers the table expression gives."""
        values = self.values.format(**{it.name: it.rows(scale) for it in DIMENSIONS}, facts=LINEORDER.rows(scale))
        names = ", ".join(column.split()[0] for column in self.columns.split(","))
        return f"""SELECT * FROM (SELECT {values}
            FROM {numbers} numbers(i), (VALUES ({shift}, {touch})) salts(shift, touch)) made({names})"""


BRAND = draw(5, 1000, "(i + shift)")
CATEGORY = f"'MFGR#' || (1 + {BRAND} // 200) || (1 + {BRAND} // 40 % 5)"
DAY = "(DATE '1992-01-01' + i::INT - 1)"
PRICE = f"(90000 + {draw(9, 110000)})"
QUANTITY, DISCOUNT = f"(1 + {draw(10, 50)})", draw(11, 11)
# Orders are stored as they were placed. Later ones go round the days again.
ORDERED = f"DATE '1992-01-01' + ((i - 1) * {DAYS_WITH_ORDERS} // {{facts}} % {DAYS_WITH_ORDERS})::INT"

CUSTOMER = StarTable(
    "customer",
    "c_custkey INT, c_name TEXT, c_address TEXT, c_city TEXT, c_nation TEXT, c_region TEXT, c_phone TEXT",
    lambda scale: int(30_000 * scale),
    party("Customer", 1),
)
SUPPLIER = StarTable(
    "supplier",
    "s_suppkey INT, s_name TEXT, s_address TEXT, s_city TEXT, s_nation TEXT, s_region TEXT, s_phone TEXT",
    lambda scale: int(2000 * scale),
    party("Supplier", 3),
)
PART = StarTable(
    "part",
    "p_partkey INT, p_name TEXT, p_mfgr TEXT, p_category TEXT, p_brand TEXT, p_size INT",
    lambda scale: 200_000 * int(1 + math.log2(max(scale, 1))),
    f"""i::INT, left(md5(i::TEXT), 20), 'MFGR#' || (1 + {BRAND} // 200), {CATEGORY},
        {CATEGORY} || lpad((1 + {BRAND} % 40)::TEXT, 2, '0'), 1 + {draw(6, 50, "(i + touch)")}""",
)
DATES = StarTable(
    "dates",
    "d_datekey INT, d_year INT, d_yearmonthnum INT, d_yearmonth TEXT, d_weeknuminyear INT",
    lambda _: 2556,
    f"""strftime({DAY}, '%Y%m%d')::INT, year({DAY})::INT, strftime({DAY}, '%Y%m')::INT, strftime({DAY}, '%b%Y'),
        (1 + dayofyear({DAY}) // 7)::INT""",
)
LINEORDER = StarTable(
    "lineorder",
    """lo_orderkey BIGINT, lo_custkey INT, lo_partkey INT, lo_suppkey INT, lo_orderdate INT, lo_quantity INT,
       lo_extendedprice BIGINT, lo_discount INT, lo_revenue BIGINT, lo_supplycost BIGINT""",
    lambda scale: int(6_000_000 * scale),
    f"""i // 4, 1 + (hash(i // 4 * 16) % {{customer}})::INT, 1 + (hash(i * 16 + 7) % {{part}})::INT,
        1 + (hash(i * 16 + 8) % {{supplier}})::INT,
        (year({ORDERED}) * 10000 + month({ORDERED}) * 100 + day({ORDERED}))::INT, {QUANTITY},
        {QUANTITY} * {PRICE}::BIGINT, {DISCOUNT}, {QUANTITY} * {PRICE}::BIGINT * (100 - {DISCOUNT}) // 100,
        {PRICE}::BIGINT * 6 // 10""",
)
DIMENSIONS = [CUSTOMER, SUPPLIER, PART, DATES]

JOINS = {
    "c_": "JOIN customer ON lo_custkey = c_custkey",
    "s_": "JOIN supplier ON lo_suppkey = s_suppkey",
    "p_": "JOIN part ON lo_partkey = p_partkey",
    "d_": "JOIN dates ON lo_orderdate = d_datekey",
}
DISCOUNTED, REVENUE = "SUM(lo_extendedprice * lo_discount)", "SUM(lo_revenue)"
PROFIT = "SUM(lo_revenue - lo_supplycost)"


def aggregate(keys: str, total: str, conditions: str = "", order: str = "") -> str:
    """It joins the dimensions that it names a column of."""
    joins = " ".join(join for prefix, join in JOINS.items() if f" {prefix}" in f" {keys} {conditions}")
    clauses = [("WHERE", conditions), ("GROUP BY", keys), ("ORDER BY", order)]
    rest = " ".join(f"{word} {text}" for word, text in clauses if text)
    return f"SELECT {keys + ', ' if keys else ''}{total} AS total FROM lineorder {joins} {rest}"


PROJECTIONS = {
    "by_discount": aggregate("d_year, d_yearmonthnum, d_weeknuminyear, lo_discount, lo_quantity", DISCOUNTED),
    "by_brand": aggregate("s_region, p_category, p_brand, d_year", REVENUE),
    "by_cities": aggregate("c_region, s_region, c_nation, s_nation, c_city, s_city, d_year, d_yearmonth", REVENUE),
    "by_nations": aggregate(
        "c_region, s_region, p_mfgr, p_category, c_nation, s_nation, d_year", f"{REVENUE} AS revenue, {PROFIT}"
    ),
    "by_city_and_brand": aggregate("c_region, s_nation, p_category, d_year, s_city, p_brand", PROFIT),
}


def queries(choose: random.Random) -> dict[str, str]:
    """The 13 queries, with other literals for each state of `choose`."""
    year, month, week = choose.randint(1992, 1997), choose.randint(1, 12), choose.randint(2, 50)
    discounts = f"lo_discount BETWEEN {(least := choose.randint(0, 8))} AND {least + 2}"
    quantities = f"lo_quantity BETWEEN {(least := choose.randint(1, 41))} AND {least + 9}"
    region, nation = f"'{REGIONS[(number := choose.randrange(25)) // 5]}'", f"'NATION {number}'"
    cities = "(" + ", ".join(f"'CITY {10 * number + it}'" for it in choose.sample(range(10), 2)) + ")"
    category, brand = f"MFGR#{(maker := choose.randint(1, 4))}{choose.randint(1, 5)}", choose.randint(10, 33)
    makers, two_years = f"p_mfgr IN ('MFGR#{maker}', 'MFGR#{maker + 1}')", f"d_year IN ({year}, {year + 1})"
    regions, years = f"c_region = {region} AND s_region = {region}", "d_year >= 1992 AND d_year <= 1997"
    both_cities = f"c_city IN {cities} AND s_city IN {cities}"
    named_month = f"{'JanFebMarAprMayJunJulAugSepOctNovDec'[3 * month - 3 : 3 * month]}{year}"

    def by_brand(parts: str) -> str:
        return aggregate("d_year, p_brand", REVENUE, f"{parts} AND s_region = {region}", "d_year, p_brand")

    def by_places(keys: str, conditions: str) -> str:
        return aggregate(f"{keys}, d_year", REVENUE, conditions, f"d_year, total DESC, {keys}")

    def profit(keys: str, conditions: str) -> str:
        return aggregate(f"d_year, {keys}", PROFIT, conditions, f"d_year, {keys}")

    return {
        "1.1": aggregate("", DISCOUNTED, f"d_year = {year} AND {discounts} AND lo_quantity < 25"),
        "1.2": aggregate("", DISCOUNTED, f"d_yearmonthnum = {year}{month:02} AND {discounts} AND {quantities}"),
        "1.3": aggregate(
            "", DISCOUNTED, f"d_weeknuminyear = {week} AND d_year = {year} AND {discounts} AND {quantities}"
        ),
        "2.1": by_brand(f"p_category = '{category}'"),
        "2.2": by_brand(f"p_brand BETWEEN '{category}{brand}' AND '{category}{brand + 7}'"),
        "2.3": by_brand(f"p_brand = '{category}{brand}'"),
        "3.1": by_places("c_nation, s_nation", f"{regions} AND {years}"),
        "3.2": by_places("c_city, s_city", f"c_nation = {nation} AND s_nation = {nation} AND {years}"),
        "3.3": by_places("c_city, s_city", f"{both_cities} AND {years}"),
        "3.4": by_places("c_city, s_city", f"{both_cities} AND d_yearmonth = '{named_month}'"),
        "4.1": profit("c_nation", f"{regions} AND {makers}"),
        "4.2": profit("s_nation, p_category", f"{regions} AND {two_years} AND {makers}"),
        "4.3": profit(
            "s_city, p_brand",
            f"c_region = {region} AND s_nation = {nation} AND {two_years} AND p_category = '{category}'",
        ),
    }
