import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.math.BigDecimal;
import java.sql.Array;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.ResultSetMetaData;
import java.sql.SQLException;
import java.sql.Savepoint;
import java.sql.Statement;
import java.sql.Types;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.Properties;
import java.util.concurrent.FutureTask;
import java.util.stream.IntStream;
import org.postgresql.PGConnection;
import org.postgresql.copy.CopyManager;
import org.postgresql.util.PGobject;

/** Checks the Postgres JDBC driver against the server that the PG* variables name, which holds the fixture. */
public class Jdbc {
    static final String AWKWARD = "it's \"a\", {b}\\\t\n; -- \u00e9\ud83d\ude42";
    static final String ENDLESS = "WITH n AS (SELECT unnest(range(10000)) AS i) SELECT MAX(a.i + d.i) FROM n a, (SELECT b.i + c.i AS i FROM n b, n c) d";
    static final String RUNNING = "SELECT COUNT(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'WITH n AS%'";
    static final String NUMBERS = "SELECT n FROM numbers ORDER BY n";
    static final String VERSION = "SELECT version FROM sys.tables WHERE name = 'numbers'";
    static final List<String> TYPES = List.of("int2", "int2", "int4", "int8", "float4", "float8", "numeric", "bool", "text",
            "bytea", "date", "time", "timestamp", "timestamptz", "_int4", "_text", "json", "json");

    interface Check {
        void run(Connection connection, Connection other) throws Exception;
    }

    interface Action {
        void run() throws Exception;
    }

    public static void main(String[] args) throws Exception {
        for (Check check : List.<Check>of(Jdbc::login, Jdbc::metadata, Jdbc::types, Jdbc::copy, Jdbc::transactions,
                Jdbc::batches, Jdbc::fetchSize, Jdbc::cancel)) {
            try (Connection connection = connect(); Connection other = connect()) {
                check.run(connection, other);
                update(other, "DELETE FROM numbers");
            }
        }
    }

    /** Logs in, and asks what a pool asks of a new connection. */
    static void login(Connection connection, Connection other) throws Exception {
        fails("28P01", () -> connect("password", "wrong"));
        same(connection.isValid(0), true);
        same(connection.getTransactionIsolation(), Connection.TRANSACTION_READ_COMMITTED);
        connection.setTransactionIsolation(Connection.TRANSACTION_READ_COMMITTED);
        same(connection.getSchema(), "public");
        connection.setSchema("shop");
        same(number(connection, "SELECT COUNT(*) FROM orders"), 2L);
        same(number(connection, "SELECT pg_backend_pid()"), (long) connection.unwrap(PGConnection.class).getBackendPID());
    }

    static void metadata(Connection connection, Connection other) throws Exception {
        DatabaseMetaData data = connection.getMetaData();
        same(lines(data.getCatalogs(), "TABLE_CAT").contains(System.getenv("PGDATABASE")), true);
        same(lines(data.getSchemas(), "TABLE_SCHEM").containsAll(List.of("pg_catalog", "public", "shop")), true);
        same(lines(data.getTables(null, "shop", "%", new String[] {"TABLE", "VIEW", "MATERIALIZED VIEW"}), "TABLE_NAME", "TABLE_TYPE"),
                List.of("by_site MATERIALIZED VIEW", "orders TABLE", "sites TABLE", "large VIEW"));
        same(lines(data.getColumns(null, "public", "kinds", "%"), "TYPE_NAME"), TYPES);
        same(lines(data.getColumns(null, "shop", "orders", "%"), "ORDINAL_POSITION", "COLUMN_NAME", "DECIMAL_DIGITS", "IS_NULLABLE"),
                List.of("1 id 0 NO", "2 site 0 YES", "3 price 2 YES", "4 ts 3 YES"));
        same(lines(data.getPrimaryKeys(null, "shop", "sites"), "COLUMN_NAME", "KEY_SEQ", "PK_NAME"), List.of("site 1 sites_pkey"));
        same(lines(data.getPrimaryKeys(null, "shop", "orders"), "COLUMN_NAME"), List.of());
        same(lines(data.getIndexInfo(null, "shop", "sites", false, true), "INDEX_NAME", "COLUMN_NAME"), List.of("sites_pkey site"));
        same(lines(data.getImportedKeys(null, "shop", "orders"), "FK_NAME"), List.of());
        same(lines(data.getTypeInfo(), "TYPE_NAME").containsAll(TYPES), true);
        same(data.getSQLKeywords().isEmpty(), false);

        ResultSetMetaData columns = connection.prepareStatement("SELECT * FROM kinds").getMetaData();
        for (int column = 1; column <= TYPES.size(); column++) {
            same(columns.getColumnTypeName(column), TYPES.get(column - 1));
        }
        same(List.of(columns.getPrecision(7), columns.getScale(7), columns.getScale(13)), List.of(12, 3, 3));
    }

    static Object[] full() throws SQLException {
        return new Object[] {(short) -128, (short) 32767, 1, Long.MIN_VALUE, 1.5f, 0.1, new BigDecimal("-123456789.012"), true,
            AWKWARD, new byte[] {0, -1, 92, 39}, LocalDate.parse("2022-08-01"), LocalTime.parse("23:59:58"),
            LocalDateTime.parse("2022-08-01T11:00:00.123"), OffsetDateTime.parse("2022-08-01T11:00:00.123456Z"),
            new Integer[] {1, null, -3}, new String[] {AWKWARD, null, "NULL", "", " "},
            json("{\"x\":1,\"y\":\"a\\\"b\"}"), json("{\"k\":1.5}")};
    }

    static void types(Connection connection, Connection other) throws Exception {
        update(connection, "SET TIME ZONE 'Asia/Kolkata'");
        Object[] full = full();
        // From its fifth run on, the driver names a statement and then asks for binary values.
        try (PreparedStatement insert = connection.prepareStatement("INSERT INTO kinds VALUES (?" + ", ?".repeat(17) + ")");
                PreparedStatement select = connection.prepareStatement("SELECT * FROM kinds WHERE c = ?")) {
            for (int run = 1; run <= 8; run++) {
                Object[] row = run % 2 == 0 ? new Object[full.length] : full.clone();
                row[2] = run;
                for (int i = 0; i < row.length; i++) {
                    insert.setObject(i + 1, row[i] instanceof Object[] array ? connection.createArrayOf(TYPES.get(i).substring(1), array) : row[i]);
                }
                same(insert.executeUpdate(), 1);
                select.setInt(1, run);
                same(kinds(select.executeQuery()), row);
            }
        }
        same(lines(connection.createStatement().executeQuery("SELECT n FROM kinds WHERE c = 1"), "n"), List.of("2022-08-01 16:30:00.123456+05:30"));

        try (PreparedStatement among = connection.prepareStatement("SELECT id FROM shop.orders WHERE id = ANY(?) AND site = ANY(?)")) {
            for (int run = 0; run < 8; run++) {
                among.setObject(1, new long[] {run % 2 + 1, 3});
                among.setObject(2, new String[] {"eu", "us", AWKWARD});
                same(lines(among.executeQuery(), "id"), List.of(String.valueOf(run % 2 + 1)));
            }
        }
    }

    static void copy(Connection connection, Connection other) throws Exception {
        CopyManager copy = connection.unwrap(PGConnection.class).getCopyAPI();
        for (String format : List.of("text", "csv", "binary")) {
            ByteArrayOutputStream out = new ByteArrayOutputStream();
            same(copy.copyOut("COPY kinds TO STDOUT (FORMAT " + format + ")", out), 8L);
            update(connection, "DELETE FROM kinds");
            same(copy.copyIn("COPY kinds FROM STDIN (FORMAT " + format + ")", new ByteArrayInputStream(out.toByteArray())), 8L);
            same(kinds(connection.createStatement().executeQuery("SELECT * FROM kinds WHERE c = 1")), full());
        }
    }

    static void transactions(Connection connection, Connection other) throws Exception {
        connection.setAutoCommit(false);
        update(connection, "INSERT INTO numbers VALUES (1)");
        Savepoint savepoint = connection.setSavepoint();
        update(connection, "INSERT INTO numbers VALUES (2)");
        fails("42P01", () -> number(connection, "SELECT * FROM nowhere"));
        fails("25P02", () -> number(connection, "SELECT 1"));
        connection.rollback(savepoint);
        connection.releaseSavepoint(savepoint);
        same(numbers(connection), List.of("1"));
        same(numbers(other), List.of());
        connection.commit();
        update(connection, "INSERT INTO numbers VALUES (3)");
        connection.rollback();
        same(numbers(other), List.of("1"));

        connection.setReadOnly(true);
        same(numbers(connection), List.of("1"));
        fails("25006", () -> update(connection, "INSERT INTO numbers VALUES (4)"));
        connection.rollback();
    }

    /** The driver ends about every 250 statements with a Sync, so a longer batch needs a transaction or rewriting to be one commit. */
    static void batches(Connection connection, Connection other) throws Exception {
        oneCommit(connection, other, 200);
        connection.setAutoCommit(false);
        oneCommit(connection, other, 1000);
        try (Connection rewriting = connect("reWriteBatchedInserts", "true")) {
            oneCommit(rewriting, other, 1000);
        }
    }

    static void oneCommit(Connection connection, Connection other, int size) throws Exception {
        long version = number(other, VERSION);
        long rows = number(other, "SELECT COUNT(*) FROM numbers");
        batch(connection, size, "7");
        fails("22P02", () -> batch(connection, size, "seven"));
        same(number(other, VERSION), version + 1);
        same(number(other, "SELECT COUNT(*) FROM numbers"), rows + size);
    }

    static void batch(Connection connection, int size, String last) throws SQLException {
        try (PreparedStatement insert = connection.prepareStatement("INSERT INTO numbers VALUES (?)")) {
            for (int row = 1; row <= size; row++) {
                insert.setObject(1, row == size ? last : String.valueOf(row), Types.OTHER);
                insert.addBatch();
            }
            same(insert.executeBatch().length, size);
        } finally {
            if (!connection.getAutoCommit()) {
                update(connection, "COMMIT");
            }
        }
    }

    static void fetchSize(Connection connection, Connection other) throws Exception {
        connection.setAutoCommit(false);
        Statement statement = connection.createStatement();
        statement.setFetchSize(300);
        ResultSet rows = statement.executeQuery("SELECT i FROM (SELECT unnest(range(1000)) AS i) t ORDER BY i");
        same(number(connection, "SELECT COUNT(*) FROM shop.orders"), 2L);
        same(lines(rows, "i"), IntStream.range(0, 1000).mapToObj(String::valueOf).toList());
        statement.setMaxRows(1);
        same(lines(statement.executeQuery("SELECT id FROM shop.orders ORDER BY id"), "id"), List.of("1"));
    }

    static void cancel(Connection connection, Connection other) throws Exception {
        Statement statement = connection.createStatement();
        FutureTask<Void> query = new FutureTask<>(() -> {
            fails("57014", () -> statement.executeQuery(ENDLESS));
            return null;
        });
        Thread thread = new Thread(query);
        thread.setDaemon(true);
        thread.start();
        while (!query.isDone() && number(other, RUNNING) == 0) {
            Thread.yield();
        }
        statement.cancel();
        query.get();
        same(number(connection, "SELECT 1"), 1L);
    }

    /** Takes further properties as names and values in turn. */
    static Connection connect(String... more) throws SQLException {
        Properties properties = new Properties();
        for (String name : List.of("user", "password", "sslmode", "sslrootcert")) {
            properties.setProperty(name, System.getenv("PG" + name.toUpperCase()));
        }
        for (int i = 0; i < more.length; i += 2) {
            properties.setProperty(more[i], more[i + 1]);
        }
        String url = "jdbc:postgresql://%s:%s/%s".formatted(System.getenv("PGHOST"), System.getenv("PGPORT"), System.getenv("PGDATABASE"));
        return DriverManager.getConnection(url, properties);
    }

    static PGobject json(String text) throws SQLException {
        PGobject json = new PGobject();
        json.setType("json");
        json.setValue(text);
        return json;
    }

    /** Reads the only row of a result from `kinds`, as the classes that `full` has. */
    static Object[] kinds(ResultSet rows) throws SQLException {
        same(rows.next(), true);
        Object[] row = full();
        for (int i = 0; i < row.length; i++) {
            Object value = rows.getObject(i + 1);
            if (value == null || value instanceof byte[]) {
                row[i] = value;
            } else if (value instanceof Array array) {
                row[i] = array.getArray();
            } else if (value instanceof PGobject object) {
                row[i] = json(object.getValue().replace(" ", ""));
            } else {
                row[i] = rows.getObject(i + 1, row[i].getClass());
            }
        }
        same(rows.next(), false);
        return row;
    }

    static List<String> lines(ResultSet rows, String... columns) throws SQLException {
        List<String> lines = new ArrayList<>();
        while (rows.next()) {
            List<String> line = new ArrayList<>();
            for (String column : columns) {
                line.add(rows.getString(column));
            }
            lines.add(String.join(" ", line));
        }
        return lines;
    }

    static List<String> numbers(Connection connection) throws SQLException {
        return lines(connection.createStatement().executeQuery(NUMBERS), "n");
    }

    static long number(Connection connection, String sql) throws SQLException {
        try (Statement statement = connection.createStatement(); ResultSet rows = statement.executeQuery(sql)) {
            same(rows.next(), true);
            return rows.getLong(1);
        }
    }

    static void update(Connection connection, String sql) throws SQLException {
        try (Statement statement = connection.createStatement()) {
            statement.executeUpdate(sql);
        }
    }

    static void same(Object actual, Object expected) {
        if (!Objects.deepEquals(actual, expected)) {
            throw new AssertionError("got, and expected: " + Arrays.deepToString(new Object[] {actual, expected}));
        }
    }

    static void fails(String state, Action action) throws Exception {
        try {
            action.run();
        } catch (SQLException error) {
            if (state.equals(error.getSQLState())) {
                return;
            }
            throw error;
        }
        throw new AssertionError("expected the error " + state);
    }
}
