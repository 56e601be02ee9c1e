import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.StringJoiner;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;

/**
 * Runs Flink in this process. Each line of input is a statement; its rows follow, and then a line "done".
 * After "PATIENCE n", a job is cancelled once it has run for n ms, and then gives a row.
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
            TableResult result = sql.startsWith("PATIENCE") ? null : tables.executeSql(sql);
            if (result == null) {
                patience = Long.parseLong(sql.split(" ")[1]);
            } else if (sql.startsWith("SELECT")) {
                result.collect().forEachRemaining(row -> {
                    StringJoiner line = new StringJoiner("\t").add(row.getKind().shortString());
                    for (int field = 0; field < row.getArity(); field++) {
                        line.add(String.valueOf(row.getField(field)));
                    }
                    System.out.println(line);
                });
            } else {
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
}
