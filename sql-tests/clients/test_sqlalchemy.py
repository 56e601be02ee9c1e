"""SQLAlchemy's inspector, reflection and statements, over both of its psycopg drivers."""

from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.pool import NullPool

from common import COLUMNS, ROWS, THOUSAND, fails, refuses_password, same

KINDS = (
    "SMALLINT; SMALLINT; INTEGER; BIGINT; REAL; DOUBLE PRECISION; NUMERIC(12, 3); BOOLEAN; TEXT; BYTEA; DATE; "
    "TIME WITHOUT TIME ZONE; TIMESTAMP(3) WITHOUT TIME ZONE; TIMESTAMP(6) WITH TIME ZONE; INTEGER[]; TEXT[]; JSON; JSON"
)


def inspector(engine):
    def columns(table, schema=None):
        found = inspect.get_columns(table, schema)
        return [(column["name"], column["type"].compile(engine.dialect), column["nullable"]) for column in found]

    inspect = sa.inspect(engine)
    same(inspect.default_schema_name, "public")
    same(sorted(set(inspect.get_schema_names()) - {"information_schema", "sys"}), ["public", "shop"])
    same(sorted(inspect.get_table_names()), ["kinds", "numbers"])
    same(sorted(inspect.get_table_names("shop")), ["orders", "sites"])
    same(inspect.get_view_names("shop"), ["large"])
    same(inspect.get_materialized_view_names("shop"), ["by_site"])
    same([inspect.has_table("orders", "shop"), inspect.has_table("orders")], [True, False])
    assert "price >" in inspect.get_view_definition("large", "shop")

    same(columns("kinds"), [(name, kind, True) for name, kind in zip(COLUMNS, KINDS.split("; "), strict=True)])
    same(columns("sites", "shop"), [("site", "TEXT", False), ("name", "TEXT", True)])
    same([column[:2] for column in columns("large", "shop")], [("id", "BIGINT"), ("price", "NUMERIC(10, 2)")])
    same([column[:2] for column in columns("by_site", "shop")], [("site", "TEXT"), ("orders", "BIGINT")])

    key = inspect.get_pk_constraint("sites", "shop")
    same((key["name"], key["constrained_columns"]), ("sites_pkey", ["site"]))
    same(inspect.get_pk_constraint("orders", "shop")["constrained_columns"], [])
    for get in [
        inspect.get_foreign_keys,
        inspect.get_indexes,
        inspect.get_unique_constraints,
        inspect.get_check_constraints,
    ]:
        same(get("sites", "shop"), [])
    same(inspect.get_table_comment("orders", "shop"), {"text": None})
    same([inspect.get_sequence_names(), inspect.get_temp_table_names(), inspect.get_enums()], [[], [], []])


def reflection(engine):
    metadata = sa.MetaData()
    metadata.reflect(engine, schema="shop", views=True)
    same(sorted(metadata.tables), ["shop.by_site", "shop.large", "shop.orders", "shop.sites"])
    same(metadata.tables["shop.sites"].primary_key.columns.keys(), ["site"])
    orders = metadata.tables["shop.orders"]
    query = sa.select(orders.c.site, sa.func.count()).where(orders.c.id.in_([1, 2])).group_by(orders.c.site)
    with engine.connect() as connection:
        same(connection.execute(query.order_by(orders.c.site).limit(1).offset(1)).all(), [("us", 1)])
        same(connection.scalars(sa.select(orders.c.site).where(orders.c.id == sa.any_([1, 3]))).all(), ["eu"])


def types(engine):
    # None would otherwise be written as JSON's null.
    json = [sa.Column(name, sa.JSON(none_as_null=True)) for name in "qr"]
    kinds = sa.Table("kinds", sa.MetaData(), *json, autoload_with=engine)
    with engine.connect() as connection:
        connection.exec_driver_sql("SET TIME ZONE 'Asia/Kolkata'")
        connection.execute(kinds.insert(), [dict(zip(COLUMNS, row, strict=True)) for row in ROWS])
        read = connection.execute(sa.select(*kinds.c[tuple(COLUMNS)]).order_by(kinds.c.c)).all()
        same(read, ROWS)
        same(read[0].n.utcoffset(), timedelta(hours=5, minutes=30))


def transactions(engine):
    numbers = sa.Table("numbers", sa.MetaData(), autoload_with=engine)
    with engine.begin() as connection:
        connection.execute(numbers.insert(), [{"n": 1}, {"n": 2}])
        with fails("25P02"), connection.begin_nested():
            connection.execute(numbers.insert(), {"n": 3})
            with fails("42P01"):
                connection.exec_driver_sql("SELECT * FROM nowhere")
            connection.exec_driver_sql("SELECT 1")
    with engine.connect() as connection:
        same(connection.get_isolation_level(), "READ COMMITTED")
        connection.execute(numbers.insert(), {"n": 4})
        connection.rollback()
        same(connection.scalars(numbers.select().order_by(numbers.c.n)).all(), [1, 2])
        same(connection.execute(numbers.delete()).rowcount, 2)
        connection.commit()


def cursors(engine):
    with engine.connect().execution_options(yield_per=300) as connection:
        parts = list(connection.scalars(sa.text(THOUSAND)).partitions(300))
        same(parts, [list(range(start, min(start + 300, 1000))) for start in range(0, 1000, 300)])


def pool(engine):
    pid = sa.select(sa.func.pg_backend_pid())
    with engine.connect() as connection:
        first = connection.scalar(pid)
    with sa.create_engine(engine.url, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as other:
        same(other.scalar(sa.select(sa.func.pg_terminate_backend(first))), True)
        while other.scalar(sa.text("SELECT COUNT(*) FROM pg_stat_activity WHERE pid = :pid"), {"pid": first}):
            pass
    # The pool's ping finds that connection dead, and replaces it.
    with engine.connect() as connection:
        assert connection.scalar(pid) != first


def login(engine):
    with refuses_password():
        sa.create_engine(engine.url, connect_args={"password": "wrong"}).connect()


for driver in ["psycopg2", "psycopg"]:
    engine = sa.create_engine(f"postgresql+{driver}://", pool_size=1, pool_pre_ping=True)
    for check in [inspector, reflection, types, transactions, cursors, pool, login]:
        check(engine)
    engine.dispose()
