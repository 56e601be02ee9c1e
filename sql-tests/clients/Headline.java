import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.Date;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Timestamp;

/** Uses the demo through the Postgres JDBC driver, and prints what it sees. Arguments: the port and the headline query. */
public class Headline {
    public static void main(String[] args) throws SQLException {
        try (Connection connection = DriverManager.getConnection("jdbc:postgresql://127.0.0.1:" + args[0] + "/any", "jdbc", "");
                Statement statement = connection.createStatement()) {
            print("headline", statement.executeQuery(args[1]));

            // From its fifth run on, the driver names the statement and asks for binary values.
            String withParameters = args[1].replace("f1 = 1", "f1 = ?").replace("'2022-08-01 12:00:00.000'", "?");
            try (PreparedStatement prepared = connection.prepareStatement(withParameters)) {
                for (int run = 0; run < 7; run++) {
                    prepared.setInt(1, 1);
                    prepared.setString(2, "2022-08-01 12:00:00.000");
                    print("prepared", prepared.executeQuery());
                }
            }
            print("answered", statement.executeQuery(
                    "SELECT projection, reason, COUNT(*) FROM sys.queries WHERE role = 'jdbc' AND reason IS NOT NULL GROUP BY 1, 2"));

            statement.execute("CREATE TABLE orders (id BIGINT, note STRING, price DECIMAL(10, 2), paid BOOLEAN, due DATE, ts TIMESTAMP(3))");
            try (PreparedStatement insert = connection.prepareStatement("INSERT INTO orders VALUES (?, ?, ?, ?, ?, ?)")) {
                for (int id = 1; id <= 20; id++) {
                    insert.setLong(1, id);
                    insert.setString(2, id == 20 ? "it's; --" : null);
                    insert.setBigDecimal(3, new BigDecimal("-1234.50"));
                    insert.setBoolean(4, true);
                    insert.setDate(5, Date.valueOf("2022-08-02"));
                    insert.setTimestamp(6, Timestamp.valueOf("2022-08-01 12:00:00.25"));
                    insert.addBatch();
                }
                insert.executeBatch();
            }
            print("version", statement.executeQuery("SELECT version FROM sys.tables WHERE schema_name = 'public' AND name = 'orders'"));

            connection.setAutoCommit(false);
            statement.setFetchSize(3);
            ResultSet all = statement.executeQuery("SELECT id FROM orders");
            int rows = 0;
            while (all.next()) {
                rows++;
            }
            System.out.println("fetched " + rows);
            print("last", statement.executeQuery("SELECT * FROM orders WHERE id = 20"));
            try {
                statement.executeQuery("SELECT * FROM nowhere");
            } catch (SQLException error) {
                System.out.println("error " + error.getSQLState());
            }
            connection.rollback();
            System.out.println("valid " + connection.isValid(30));
        }
    }

    private static void print(String label, ResultSet rows) throws SQLException {
        while (rows.next()) {
            StringBuilder line = new StringBuilder(label);
            for (int column = 1; column <= rows.getMetaData().getColumnCount(); column++) {
                line.append(' ').append(rows.getObject(column));
            }
            System.out.println(line);
        }
    }
}
