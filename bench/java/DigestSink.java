import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Set;
import java.util.StringJoiner;
import java.util.stream.IntStream;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.sink.DynamicTableSink;
import org.apache.flink.table.connector.sink.SinkV2Provider;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.TimestampData;
import org.apache.flink.table.factories.DynamicTableSinkFactory;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.types.RowKind;

/** The connector `digest`: each writer folds its changelog as ../digest.py says, into a file in the folder `path`. */
public class DigestSink implements DynamicTableSinkFactory {
    private static final ConfigOption<String> PATH = ConfigOptions.key("path").stringType().noDefaultValue();

    @Override
    public String factoryIdentifier() {
        return "digest";
    }

    @Override
    public Set<ConfigOption<?>> requiredOptions() {
        return Set.of(PATH);
    }

    @Override
    public Set<ConfigOption<?>> optionalOptions() {
        return Set.of();
    }

    @Override
    public DynamicTableSink createDynamicTableSink(Context context) {
        var type = (RowType) context.getPhysicalRowDataType().getLogicalType();
        return new Table(context.getCatalogTable().getOptions().get(PATH.key()), type);
    }

    private record Table(String folder, RowType type) implements DynamicTableSink {
        /** With the old row of each update, so that it can be subtracted. */
        @Override
        public ChangelogMode getChangelogMode(ChangelogMode requested) {
            return ChangelogMode.all();
        }

        @Override
        public SinkRuntimeProvider getSinkRuntimeProvider(DynamicTableSink.Context context) {
            return SinkV2Provider.of(writers(folder, type));
        }

        @Override
        public DynamicTableSink copy() {
            return this;
        }

        @Override
        public String asSummaryString() {
            return "digest";
        }
    }

    private static Sink<RowData> writers(String folder, RowType type) {
        return context -> new Writer(Path.of(folder, context.getTaskInfo().getIndexOfThisSubtask() + ".digest"), type);
    }

    private static class Writer implements SinkWriter<RowData> {
        private final Path file;
        private final RowData.FieldGetter[] fields;
        private final MessageDigest md5;
        private long rows;
        private long hashSum;

        Writer(Path file, RowType type) throws IOException {
            this.file = file;
            fields = IntStream.range(0, type.getFieldCount())
                    .mapToObj(at -> RowData.createFieldGetter(type.getTypeAt(at), at))
                    .toArray(RowData.FieldGetter[]::new);
            try {
                md5 = MessageDigest.getInstance("MD5");
            } catch (NoSuchAlgorithmException missing) {
                throw new IOException(missing);
            }
        }

        private static String text(Object value) {
            if (value instanceof TimestampData time) {
                return Long.toString(time.getMillisecond() * 1000 + time.getNanoOfMillisecond() / 1000);
            }
            return value == null ? "<null>" : value.toString();
        }

        @Override
        public void write(RowData row, SinkWriter.Context context) {
            var line = new StringJoiner("|");
            for (var field : fields) {
                line.add(text(field.getFieldOrNull(row)));
            }
            int sign = row.getRowKind() == RowKind.INSERT || row.getRowKind() == RowKind.UPDATE_AFTER ? 1 : -1;
            rows += sign;
            hashSum += sign * ByteBuffer.wrap(md5.digest(line.toString().getBytes(StandardCharsets.UTF_8))).getLong();
        }

        @Override
        public void flush(boolean endOfInput) {}

        @Override
        public void close() throws IOException {
            Files.writeString(file, rows + " " + hashSum);
        }
    }
}
