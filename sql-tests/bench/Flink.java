import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.time.ZoneId;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.json.JsonWriteFeature;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;
import org.apache.flink.types.Row;
import org.apache.flink.util.CloseableIterator;

/**
 * Runs Flink in this process. Each line of input is a statement; its rows follow, and then a line "done".
 * After "PATIENCE n", a job is cancelled once it has run for n ms, and then gives a row.
 * After "SET key=value", statements run with that setting.
 * "EXACT statement" gives one line of JSON, with the result's types and rows or with the error.
 */
public class Flink {
    public static void main(String[] settings) throws Exception {
        Configuration configuration = new Configuration();
        for (String setting : settings) {
            configuration.setString(setting.split("=")[0], setting.split("=")[1]);
        }
        TableEnvironment tables = TableEnvironment.create(configuration);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        long patience = Long.MAX_VALUE;
        for (String sql = input.readLine(); sql != null; sql = input.readLine()) {
            String argument = sql.substring(sql.indexOf(' ') + 1);
            if (sql.startsWith("PATIENCE")) {
                patience = Long.parseLong(argument);
            } else if (sql.startsWith("SET")) {
                tables.getConfig().set(argument.split("=")[0], argument.split("=")[1]);
            } else if (sql.startsWith("EXACT")) {
                var ascii = new ObjectMapper().writer().with(JsonWriteFeature.ESCAPE_NON_ASCII);
                System.out.println(ascii.writeValueAsString(exact(tables, argument)));
            } else if (sql.startsWith("SELECT")) {
                tables.executeSql(sql).collect().forEachRemaining(row -> {
                    StringJoiner line = new StringJoiner("\t").add(row.getKind().shortString());
                    for (int field = 0; field < row.getArity(); field++) {
                        line.add(String.valueOf(row.getField(field)));
                    }
                    System.out.println(line);
                });
            } else {
                TableResult result = tables.executeSql(sql);
                try {
                    result.await(patience, TimeUnit.MILLISECONDS);
                } catch (TimeoutException late) {
                    result.getJobClient().get().cancel().get();
                    result.getJobClient().get().getJobExecutionResult().exceptionally(cancelled -> null).get();
                    System.out.println("+I\tcancelled");
                }
            }
            System.out.println("done");
        }
        System.exit(0);
    }

    /** An error is "refused" if the statement could not be planned, and "thrown" if a value caused it. */
    private static Map<String, Object> exact(TableEnvironment tables, String sql) {
        boolean hasStarted = false;
        try {
            TableResult result = tables.executeSql(sql);
            hasStarted = true;
            ZoneId zone = tables.getConfig().getLocalTimeZone();
            List<Object> rows = new ArrayList<>();
            try (CloseableIterator<Row> results = result.collect()) {
                results.forEachRemaining(row -> rows.add(plain(row, zone)));
            }
            var types = result.getResolvedSchema().getColumnDataTypes().stream().map(String::valueOf).toList();
            return Map.of("types", types, "rows", rows);
        } catch (Exception | AssertionError error) {
            Throwable cause = error;
            while (cause.getCause() != null) {
                cause = cause.getCause();
            }
            // A job fails with these if the planner made code that does not compile, or took a NULL for impossible.
            boolean isPlannersFault = cause.getClass().getSimpleName().matches("(Compile|Enforcer)Exception");
            return Map.of(hasStarted && !isPlannersFault ? "thrown" : "refused", cause.toString());
        }
    }

    /** Rows and arrays become lists, bytes become hexadecimal digits, and other values become Java's text. */
    private static Object plain(Object value, ZoneId zone) {
        if (value instanceof Row row) {
            Object[] fields = new Object[row.getArity()];
            Arrays.setAll(fields, row::getField);
            return plain(fields, zone);
        } else if (value instanceof Object[] items) {
            return Arrays.stream(items).map(item -> plain(item, zone)).toList();
        } else if (value instanceof byte[] bytes) {
            return HexFormat.of().formatHex(bytes);
        } else if (value instanceof Instant instant) {
            return instant.atZone(zone).toOffsetDateTime().toString();
        }
        return value == null ? null : value.toString();
    }
}
