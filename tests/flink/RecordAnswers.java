import java.lang.invoke.MethodHandle;
import java.math.BigDecimal;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Instant;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.format.DateTimeFormatter;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.functions.FunctionContext;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.table.functions.SpecializedFunction;
import org.apache.flink.table.functions.UserDefinedFunction;

/**
 * RecordAnswers FILE...: rewrites each answer in the files with Flink's. tests/integration/flink_functions.rs describes
 * their form.
 *
 * <p>An expression goes through Flink's own code generator, with its arguments as columns. That needs no job, so one
 * that fails takes no others with it. A whole query runs as a job, and so do the ARRAY_ functions, which need the
 * generator themselves.
 */
public class RecordAnswers {
    private static final Map<String, String> SETTINGS = Map.of(
            "execution.runtime-mode", "batch",
            "parallelism.default", "1",
            "jobmanager.bind-host", "127.0.0.1",
            "jobmanager.rpc.address", "127.0.0.1",
            "taskmanager.bind-host", "127.0.0.1",
            "taskmanager.host", "127.0.0.1",
            "rest.address", "127.0.0.1",
            "rest.bind-address", "127.0.0.1",
            "rest.bind-port", "0");

    private static TableEnvironment flink;
    private static SpecializedFunction.SpecializedContext generator;
    private static final Map<String, MethodHandle> COMPILED = new HashMap<>();

    /** Flink lends its code generator to a function that it is planning. */
    public static class Borrower extends ScalarFunction implements SpecializedFunction {
        public Integer eval() {
            return 0;
        }

        @Override
        public UserDefinedFunction specialize(SpecializedContext context) {
            generator = context;
            return this;
        }
    }

    public static void main(String[] files) throws Exception {
        for (var file : files) {
            record(Path.of(file));
        }
        System.exit(0);
    }

    private static void enterZone(String zone) {
        var configuration = Configuration.fromMap(SETTINGS);
        configuration.setString("table.local-time-zone", zone);
        flink = TableEnvironment.create(configuration);
        flink.createTemporarySystemFunction("borrow", new Borrower());
        flink.explainSql("SELECT borrow()");
        COMPILED.clear();
    }

    private static void record(Path file) throws Exception {
        enterZone("UTC");
        var lines = new ArrayList<String>();
        List<String> heading = List.of();
        for (var line : Files.readAllLines(file)) {
            if (line.startsWith("zone ")) {
                enterZone(line.substring("zone ".length()));
            } else if (line.startsWith("  ")) {
                line = answered(line, heading.get(0), heading.subList(1, heading.size()));
            } else if (line.contains(" =>") && !line.startsWith("#")) {
                line = answered(line, line.split(" =>")[0], List.of());
            } else {
                heading = cells(line);
            }
            lines.add(line);
        }
        Files.write(file, lines);
    }

    private static List<String> cells(String line) {
        return List.of(line.strip().split(" \\| "));
    }

    private static String answered(String line, String expression, List<String> types) {
        var question = line.split(" =>")[0];
        var difference = line.contains(" ~~ ") ? line.substring(line.indexOf(" ~~ ")) : "";
        var values = new ArrayList<Object>();
        var literal = expression;
        for (int index = 0; index < types.size(); index++) {
            var argument = "CAST(%s AS %s)".formatted(cells(question).get(index), types.get(index));
            literal = literal.replace("?" + (index + 1), argument);
            try {
                values.add(compile(argument, List.of()).invoke());
            } catch (Throwable failure) {
                throw new IllegalArgumentException("a bad argument in: " + line, failure);
            }
        }
        var query = expression.startsWith("ARRAY_") ? "SELECT " + literal : expression;
        String answer;
        try {
            answer = json(query.startsWith("SELECT ")
                    ? flink.executeSql(query).collect().next().getField(0)
                    : compile(expression, types).invokeWithArguments(values));
        } catch (Throwable failure) {
            while (failure.getCause() != null) {
                failure = failure.getCause();
            }
            System.err.printf("%s: %s%n", literal, failure.toString().lines().findFirst().orElse(""));
            answer = "ERROR";
        }
        return question + " => " + answer + difference;
    }

    private static MethodHandle compile(String expression, List<String> types) {
        return COMPILED.computeIfAbsent(expression + types, key -> {
            var fields = new DataTypes.Field[types.size()];
            var columns = new ArrayList<>(List.of("0 AS unused"));
            for (int index = 0; index < fields.length; index++) {
                var name = "c" + (index + 1);
                var type = generator.getCallContext().getDataTypeFactory().createDataType(types.get(index));
                fields[index] = DataTypes.FIELD(name, type);
                columns.add("CAST(NULL AS %s) AS %s".formatted(types.get(index), name));
            }
            var sql = expression.replaceAll("\\?(\\d)", "c$1");
            var query = flink.sqlQuery("SELECT %s FROM (SELECT %s)".formatted(sql, String.join(", ", columns)));
            var result = query.getResolvedSchema().getColumnDataTypes().get(0);
            var context = new FunctionContext(null, RecordAnswers.class.getClassLoader(), null);
            return generator.createEvaluator(sql, result.nullable(), fields).open(context);
        });
    }

    /** As Freshet prints a value inside an array. */
    private static String json(Object value) {
        if (value instanceof Object[] elements) {
            return Arrays.stream(elements).map(RecordAnswers::json).collect(Collectors.joining(",", "[", "]"));
        } else if (value instanceof Map<?, ?> map) {
            var entries = map.keySet().stream().map(key -> quote(String.valueOf(key)) + ":" + json(map.get(key)));
            return entries.sorted().collect(Collectors.joining(",", "{", "}"));
        } else if (value instanceof Instant instant) {
            var zoned = instant.atZone(flink.getConfig().getLocalTimeZone());
            return quote(local(zoned.toLocalDateTime()) + zoned.getOffset());
        } else if (value instanceof LocalDateTime time) {
            return quote(local(time));
        } else if (value instanceof byte[] bytes) {
            return quote(Base64.getEncoder().encodeToString(bytes));
        } else if (value instanceof BigDecimal decimal) {
            return decimal.toPlainString();
        }
        return value instanceof String || value instanceof LocalDate ? quote(value.toString()) : String.valueOf(value);
    }

    private static String local(LocalDateTime time) {
        var fraction = time.getNano() == 0 ? "" : time.getNano() % 1_000_000 == 0 ? ".SSS" : ".SSSSSS";
        return time.format(DateTimeFormatter.ofPattern("uuuu-MM-dd'T'HH:mm:ss" + fraction));
    }

    private static String quote(String text) {
        var quoted = new StringBuilder("\"");
        // Half of a surrogate pair leaves Flink as a question mark.
        text.codePoints().forEach(point -> quoted.append(switch (Character.getType(point)) {
            case Character.CONTROL -> "\\u%04x".formatted(point);
            case Character.SURROGATE -> "?";
            default -> (point == '"' || point == '\\' ? "\\" : "") + Character.toString(point);
        }));
        return quoted + "\"";
    }
}
