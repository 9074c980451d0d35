import java.math.BigDecimal;
import java.sql.*;
import java.time.*;
import java.util.*;

/** Uses a daemon through Postgres's JDBC driver. Arguments: URL PASSWORD */
public class JdbcClient {
    static void expect(Object found, Object wanted) {
        if (!Objects.deepEquals(found, wanted)) throw new AssertionError("found " + found + ", wanted " + wanted);
    }

    static List<String> column(ResultSet rows, String name) throws SQLException {
        List<String> values = new ArrayList<>();
        while (rows.next()) values.add(rows.getString(name));
        return values;
    }

    public static void main(String[] arguments) throws Exception {
        TimeZone.setDefault(TimeZone.getTimeZone("Asia/Tokyo"));
        try (Connection connection = DriverManager.getConnection(arguments[0], "anyone", arguments[1])) {
            Statement statement = connection.createStatement();
            expect(column(statement.executeQuery("SHOW timezone"), "timezone"), List.of("UTC"));
            statement.execute("CREATE TABLE t (i INT, d DECIMAL(20, 4), s STRING, y BYTES, day DATE, t TIMESTAMP, z TIMESTAMP_LTZ)");

            BigDecimal amount = new BigDecimal("-1234567890123456.0010");
            LocalDateTime at = LocalDateTime.of(2026, 3, 9, 10, 0, 0, 123456000);
            OffsetDateTime instant = at.atOffset(ZoneOffset.UTC);
            PreparedStatement insert = connection.prepareStatement("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?, ?)");
            for (int i = 0; i < 8; i++) {
                Object[] row = {i, amount, "it's ?", new byte[] {0, -1}, at.toLocalDate(), at, instant};
                for (int column = 0; column < row.length; column++) insert.setObject(column + 1, row[column]);
                if (i % 2 == 1) {
                    // These come with no type, and with this machine's offset.
                    insert.setDate(5, java.sql.Date.valueOf(at.toLocalDate()));
                    insert.setTimestamp(6, Timestamp.valueOf(at));
                    insert.setTimestamp(7, Timestamp.from(instant.toInstant()));
                }
                insert.addBatch();
            }
            expect(insert.executeBatch(), new int[] {1, 1, 1, 1, 1, 1, 1, 1});

            // After five runs, the driver names its statement and asks for binary values.
            PreparedStatement select = connection.prepareStatement("SELECT * FROM t WHERE i = ? AND day = ? AND t = ?");
            for (int i = 0; i < 8; i++) {
                select.setInt(1, i);
                select.setDate(2, java.sql.Date.valueOf(at.toLocalDate()));
                select.setTimestamp(3, Timestamp.valueOf(at));
                ResultSet row = select.executeQuery();
                expect(row.next(), true);
                expect(List.of(row.getInt(1), row.getBigDecimal(2), row.getString(3)), List.of(i, amount, "it's ?"));
                expect(row.getBytes(4), new byte[] {0, -1});
                expect(row.getObject(5, LocalDate.class), at.toLocalDate());
                expect(row.getObject(6, LocalDateTime.class), at);
                expect(row.getObject(7, OffsetDateTime.class).toInstant(), instant.toInstant());
                if (i == 6) statement.execute("ALTER TABLE t ADD COLUMN later BIGINT");
                expect(row.getMetaData().getColumnCount(), i == 7 ? 8 : 7);
            }

            statement.execute("CREATE DYNAMIC TABLE total AS SELECT count(*) AS n FROM t WHERE s = SESSION_CONFIGS()['dt.args.s']");
            statement.execute("SET dt.args.s = 'it''s ?'; REFRESH DYNAMIC TABLE total");
            expect(statement.getMoreResults(), true);
            expect(column(statement.getResultSet(), "mode"), List.of("full"));
            expect(column(statement.executeQuery("SELECT n FROM total"), "n"), List.of("8"));

            DatabaseMetaData about = connection.getMetaData();
            expect(column(about.getTables(null, "default", "%", new String[] {"TABLE"}), "TABLE_NAME"), List.of("t", "total"));
            expect(column(about.getColumns(null, "default", "total", "%"), "COLUMN_NAME"), List.of("n"));

            // Only a cursor can get the first rows of a result without an end.
            connection.setAutoCommit(false);
            statement.setFetchSize(100);
            ResultSet endless = statement.executeQuery("SELECT value FROM generate_series(1, 1000000000000000)");
            for (long i = 1; i <= 20000; i++) expect(endless.next() ? endless.getLong(1) : null, i);
            connection.commit();
            expect(connection.isValid(60), true);
        }
    }
}
