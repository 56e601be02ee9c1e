"""Nexmark's tables and queries, written from the benchmark's description. Both engines get the same text."""

TIMED = "ts TIMESTAMP(3), extra STRING, WATERMARK FOR ts AS ts - INTERVAL '4' SECOND"
TABLES = {
    "person": "id BIGINT, name STRING, email_address STRING, credit_card STRING, city STRING, state STRING",
    "auction": """id BIGINT, item_name STRING, description STRING, initial_bid BIGINT, reserve BIGINT,
        expires TIMESTAMP(3), seller BIGINT, category BIGINT""",
    "bid": "auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, url STRING",
}

KINDS = {"n": "BIGINT", "s": "STRING", "t": "TIMESTAMP(3)", "d": "DECIMAL(23, 3)"}
BANDS = ["", "price < 10000", "price >= 10000 AND price < 1000000", "price >= 1000000"]
DAY = "DATE_FORMAT(ts, 'yyyy-MM-dd')"
IN_TIME = "auction a JOIN bid b ON a.id = b.auction AND b.ts BETWEEN a.ts AND a.expires"
BIDS_IN_HOPS = """SELECT auction, COUNT(*) AS bids, window_start, window_end
    FROM TABLE(HOP(TABLE bid, DESCRIPTOR(ts), INTERVAL '2' SECOND, INTERVAL '10' SECOND))
    GROUP BY auction, window_start, window_end"""
CHANNELS = {"apple": "0", "google": "1", "facebook": "2", "baidu": "3"}
CHANNEL_ID = "REGEXP_EXTRACT(url, '(&|^)channel_id=([^&]*)', 2)"


def by_band(*counted: str) -> str:
    return ", ".join(f"COUNT({it})" + (f" FILTER (WHERE {band})" if band else "") for it in counted for band in BANDS)


def tumbling(table: str, time: str = "ts") -> str:
    return f"TABLE(TUMBLE(TABLE {table}, DESCRIPTOR({time}), INTERVAL '10' SECOND))"


def ranked(columns: str, rows: str, by: str, order: str, most: int) -> str:
    numbered = f"SELECT {columns}, ROW_NUMBER() OVER (PARTITION BY {by} ORDER BY {order}) AS place FROM {rows}"
    return f"({numbered}) ranked WHERE place <= {most}"


AUDIENCE = by_band("*", "DISTINCT bidder", "DISTINCT auction")
BID = "auction, bidder, price, channel, url, ts, extra"
WON = """a.id, a.item_name, a.description, a.initial_bid, a.reserve, a.ts, a.expires, a.seller, a.category, a.extra,
    b.bidder, b.price, b.ts AS bid_ts, b.extra AS bid_extra"""

# Each with a letter for the type of each of its columns.
QUERIES: dict[int, tuple[str, str]] = {
    0: ("nnnts", "SELECT auction, bidder, price, ts, extra FROM bid"),
    1: ("nndts", "SELECT auction, bidder, 0.908 * price, ts, extra FROM bid"),
    2: ("nn", "SELECT auction, price FROM bid WHERE MOD(auction, 123) = 0"),
    3: (
        "sssn",
        """SELECT p.name, p.city, p.state, a.id FROM auction a JOIN person p ON a.seller = p.id
        WHERE a.category = 10 AND p.state IN ('or', 'id', 'ca')""",
    ),
    4: (
        "nn",
        f"""SELECT category, SUM(best) / COUNT(*) FROM (SELECT a.category, MAX(b.price) AS best FROM {IN_TIME}
        GROUP BY a.id, a.category) sold GROUP BY category""",
    ),
    5: (
        "nn",
        f"""SELECT own.auction, own.bids FROM ({BIDS_IN_HOPS}) own JOIN
        (SELECT MAX(bids) AS most, window_start, window_end FROM ({BIDS_IN_HOPS}) counted
         GROUP BY window_start, window_end) peak
        ON own.window_start = peak.window_start AND own.window_end = peak.window_end AND own.bids >= peak.most""",
    ),
    7: (
        "nnnts",
        f"""SELECT b.auction, b.price, b.bidder, b.ts, b.extra FROM bid b JOIN
        (SELECT MAX(price) AS most, window_time AS ended FROM {tumbling("bid")}
         GROUP BY window_start, window_end, window_time) peak
        ON b.price = peak.most WHERE b.ts BETWEEN peak.ended - INTERVAL '10' SECOND AND peak.ended""",
    ),
    8: (
        "nst",
        f"""SELECT p.id, p.name, p.window_start FROM
        (SELECT id, name, window_start, window_end FROM {tumbling("person")}
         GROUP BY id, name, window_start, window_end) p JOIN
        (SELECT seller, window_start, window_end FROM {tumbling("auction")} GROUP BY seller, window_start, window_end) a
        ON p.id = a.seller AND p.window_start = a.window_start AND p.window_end = a.window_end""",
    ),
    9: (
        "nssnnttnnsnnts",
        f"""SELECT id, item_name, description, initial_bid, reserve, ts, expires, seller, category, extra,
        bidder, price, bid_ts, bid_extra FROM {ranked(WON, IN_TIME, "a.id", "b.price DESC, b.ts", 1)}""",
    ),
    10: ("nnntsss", f"SELECT auction, bidder, price, ts, extra, {DAY}, DATE_FORMAT(ts, 'HH:mm') FROM bid"),
    11: (
        "nntt",
        """SELECT bidder, COUNT(*), SESSION_START(ts, INTERVAL '10' SECOND), SESSION_END(ts, INTERVAL '10' SECOND)
        FROM bid GROUP BY bidder, SESSION(ts, INTERVAL '10' SECOND)""",
    ),
    12: (
        "nntt",
        f"""SELECT bidder, COUNT(*), window_start, window_end FROM {tumbling("arriving", "arrived")}
        GROUP BY bidder, window_start, window_end""",
    ),
    13: (
        "nnnts",
        "SELECT b.auction, b.bidder, b.price, b.ts, s.label FROM bid b JOIN side s ON MOD(b.auction, 10000) = s.id",
    ),
    14: (
        "nndstsn",
        """SELECT auction, bidder, 0.908 * price,
        CASE WHEN HOUR(ts) BETWEEN 8 AND 18 THEN 'day' WHEN HOUR(ts) <= 6 OR HOUR(ts) >= 20 THEN 'night' ELSE 'dusk' END,
        ts, extra, CHAR_LENGTH(extra) - CHAR_LENGTH(REPLACE(extra, 'c', ''))
        FROM bid WHERE 0.908 * price > 1000000 AND 0.908 * price < 50000000""",
    ),
    15: ("s" + "n" * 12, f"SELECT {DAY}, {AUDIENCE} FROM bid GROUP BY {DAY}"),
    16: (
        "sss" + "n" * 12,
        f"SELECT channel, {DAY}, MAX(DATE_FORMAT(ts, 'HH:mm')), {AUDIENCE} FROM bid GROUP BY channel, {DAY}",
    ),
    17: (
        "ns" + "n" * 8,
        f"""SELECT auction, {DAY}, {by_band("*")}, MIN(price), MAX(price), SUM(price) / COUNT(price), SUM(price)
        FROM bid GROUP BY auction, {DAY}""",
    ),
    18: ("nnnssts", f"SELECT {BID} FROM {ranked(BID, 'bid', 'bidder, auction', 'ts DESC', 1)}"),
    19: ("nnnsstsn", f"SELECT {BID}, place FROM {ranked(BID, 'bid', 'auction', 'price DESC', 10)}"),
    20: (
        "nnnsstsssnnttnns",
        """SELECT b.auction, b.bidder, b.price, b.channel, b.url, b.ts, b.extra, a.item_name, a.description,
        a.initial_bid, a.reserve, a.ts, a.expires, a.seller, a.category, a.extra
        FROM bid b JOIN auction a ON b.auction = a.id WHERE a.category = 10""",
    ),
    21: (
        "nnnss",
        f"""SELECT auction, bidder, price, channel,
        CASE {" ".join(f"WHEN LOWER(channel) = '{name}' THEN '{number}'" for name, number in CHANNELS.items())}
        ELSE {CHANNEL_ID} END FROM bid
        WHERE {CHANNEL_ID} IS NOT NULL OR LOWER(channel) IN ({", ".join(f"'{name}'" for name in CHANNELS)})""",
    ),
    22: (
        "nnnssss",
        f"""SELECT auction, bidder, price, channel, {", ".join(f"SPLIT_INDEX(url, '/', {it})" for it in (3, 4, 5))}
        FROM bid""",
    ),
}
