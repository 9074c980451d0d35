import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;

/** RunSql KEY=VALUE... -- STATEMENT...: runs each statement to its end on a mini cluster in this process. */
public class RunSql {
    public static void main(String[] args) {
        try {
            var configuration = new Configuration();
            int at = 0;
            for (; !args[at].equals("--"); at++) {
                var setting = args[at].split("=", 2);
                configuration.setString(setting[0], setting[1]);
            }
            var environment = TableEnvironment.create(configuration);
            while (++at < args.length) {
                environment.executeSql(args[at]).await();
            }
        } catch (Throwable failure) {
            failure.printStackTrace();
            System.exit(1);
        }
        // The output is committed; the cluster's threads would only add to the wall time.
        System.exit(0);
    }
}
