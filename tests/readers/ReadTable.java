import com.fasterxml.jackson.databind.ObjectMapper;
import io.delta.kernel.Scan;
import io.delta.kernel.TableManager;
import io.delta.kernel.data.ColumnVector;
import io.delta.kernel.data.FilteredColumnarBatch;
import io.delta.kernel.data.Row;
import io.delta.kernel.defaults.engine.DefaultEngine;
import io.delta.kernel.engine.Engine;
import io.delta.kernel.engine.FileReadResult;
import io.delta.kernel.internal.InternalScanFileUtils;
import io.delta.kernel.internal.data.ScanStateRow;
import io.delta.kernel.internal.util.Utils;
import io.delta.kernel.types.*;
import java.io.BufferedOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Path;
import java.time.Instant;
import java.time.LocalDate;
import java.time.ZoneOffset;
import java.time.format.DateTimeFormatter;
import java.time.temporal.ChronoUnit;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Optional;
import java.util.function.IntFunction;
import java.util.stream.IntStream;
import org.apache.hadoop.conf.Configuration;

/**
 * Prints a Delta table's rows as Delta's Java kernel finds them: one JSON object a line, in no particular order.
 * Values are spelled as read_table.py spells them, so that one expectation serves every reader.
 */
public class ReadTable {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final DateTimeFormatter SECONDS = DateTimeFormatter.ofPattern("uuuu-MM-dd HH:mm:ss");
    private static final DateTimeFormatter MICROS = DateTimeFormatter.ofPattern("uuuu-MM-dd HH:mm:ss.SSSSSS");

    public static void main(String[] args) throws IOException {
        if (args.length < 1 || args.length > 2) {
            System.err.println("usage: read-table FOLDER [VERSION]");
            System.exit(2);
        }
        Engine engine = DefaultEngine.create(new Configuration());
        var snapshot = TableManager.loadSnapshot("file:" + Path.of(args[0]).toAbsolutePath().normalize());
        if (args.length == 2) {
            snapshot = snapshot.atVersion(Long.parseLong(args[1]));
        }
        Scan scan = snapshot.build(engine).getScanBuilder().build();
        Row state = scan.getScanState(engine);
        try (var out = new BufferedOutputStream(System.out); var batches = scan.getScanFiles(engine)) {
            while (batches.hasNext()) {
                try (var files = batches.next().getRows()) {
                    while (files.hasNext()) {
                        printFile(engine, state, files.next(), out);
                    }
                }
            }
        }
    }

    private static void printFile(Engine engine, Row state, Row file, OutputStream out) throws IOException {
        var status = Utils.singletonCloseableIterator(InternalScanFileUtils.getAddFileStatus(file));
        var physical = engine.getParquetHandler()
                .readParquetFiles(status, ScanStateRow.getPhysicalDataReadSchema(state), Optional.empty())
                .map(FileReadResult::getData);
        // This adds the partition values, and deselects the rows that the deletion vector names.
        try (var batches = Scan.transformPhysicalData(engine, state, file, physical)) {
            while (batches.hasNext()) {
                printBatch(batches.next(), out);
            }
        }
    }

    private static void printBatch(FilteredColumnarBatch batch, OutputStream out) throws IOException {
        var data = batch.getData();
        var selected = batch.getSelectionVector().orElse(null);
        for (int row = 0; row < data.getSize(); row++) {
            if (selected == null || (!selected.isNullAt(row) && selected.getBoolean(row))) {
                out.write(JSON.writeValueAsBytes(struct(data.getSchema(), data::getColumnVector, row)));
                out.write('\n');
            }
        }
    }

    private static Map<String, Object> struct(StructType type, IntFunction<ColumnVector> columns, int row) {
        var fields = new LinkedHashMap<String, Object>();
        for (int i = 0; i < type.length(); i++) {
            fields.put(type.at(i).getName(), value(type.at(i).getDataType(), columns.apply(i), row));
        }
        return fields;
    }

    /** Jackson writes bytes in base64, and NaN and the infinities as strings. */
    private static Object value(DataType type, ColumnVector column, int row) {
        if (column.isNullAt(row)) return null;
        if (type instanceof BooleanType) return column.getBoolean(row);
        if (type instanceof ByteType) return column.getByte(row);
        if (type instanceof ShortType) return column.getShort(row);
        if (type instanceof IntegerType) return column.getInt(row);
        if (type instanceof LongType) return column.getLong(row);
        if (type instanceof FloatType) return (double) column.getFloat(row);
        if (type instanceof DoubleType) return column.getDouble(row);
        if (type instanceof StringType) return column.getString(row);
        if (type instanceof BinaryType) return column.getBinary(row);
        if (type instanceof DecimalType) return column.getDecimal(row).toPlainString();
        if (type instanceof DateType) return LocalDate.ofEpochDay(column.getInt(row)).toString();
        if (type instanceof TimestampNTZType) return timestamp(column.getLong(row));
        if (type instanceof TimestampType) return timestamp(column.getLong(row)) + "+00:00";
        if (type instanceof StructType struct) return struct(struct, column::getChild, row);
        if (type instanceof ArrayType array) {
            var items = column.getArray(row);
            var elements = items.getElements();
            return IntStream.range(0, items.getSize()).mapToObj(i -> value(array.getElementType(), elements, i)).toList();
        }
        if (type instanceof MapType map) {
            var entries = column.getMap(row);
            var found = new LinkedHashMap<Object, Object>();
            for (int i = 0; i < entries.getSize(); i++) {
                found.put(value(map.getKeyType(), entries.getKeys(), i), value(map.getValueType(), entries.getValues(), i));
            }
            return found;
        }
        throw new UnsupportedOperationException("cannot print a value of type " + type);
    }

    private static String timestamp(long micros) {
        var time = Instant.EPOCH.plus(micros, ChronoUnit.MICROS).atOffset(ZoneOffset.UTC);
        return time.format(time.getNano() == 0 ? SECONDS : MICROS);
    }
}
