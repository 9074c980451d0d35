"""Uses a daemon through psycopg 3. usage: psycopg_client.py URL"""

import datetime as dt
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psycopg

URL = sys.argv[1]
COLUMNS = (
    "(b BOOLEAN, i BIGINT, f DOUBLE, d DECIMAL(38, 10), s STRING, y BYTES, day DATE, t TIMESTAMP, z TIMESTAMP_LTZ)"
)
AT = dt.datetime(2026, 3, 9, 10, 0, 0, 123456)
ROWS = [
    (True, -(2**63), 0.1, Decimal("9999999999999999999999999999.0000000001"), "it's; -- $1 \\ é", b"\x00\xff"),
    (False, 5, float("-inf"), Decimal("-0.00005"), "", b""),
    (False, 70000, 1e300, Decimal("1E+4"), "NULL", b"'"),
    (False, 70001, 0.0, Decimal("0"), "${env:HOME}", b"a"),
]
ROWS = [(*row, AT.date(), AT, AT.replace(tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=30)))) for row in ROWS]
ROWS.append((None,) * 9)


def fails(action, error, text):
    try:
        action()
    except error as raised:
        assert text in str(raised), raised
    else:
        raise AssertionError(f"no error about {text}")


def values_survive_in_text_and_in_binary(connection):
    for form in "tb":
        connection.execute(f"CREATE TABLE {form} {COLUMNS}")
        insert = f"INSERT INTO {form} VALUES ({', '.join([f'%{form}'] * 9)})"
        for row in ROWS:
            assert connection.execute(insert, row).rowcount == 1
        for binary in (False, True):
            found = connection.execute(f"SELECT * FROM {form} ORDER BY i", binary=binary).fetchall()
            assert found == ROWS, found
    assert connection.execute("UPDATE t SET s = %s WHERE i > %s", ["x", 5]).rowcount == 2
    assert connection.execute("SELECT i FROM t WHERE day = %s ORDER BY i LIMIT %s", ["2026-03-09", 1]).fetchall()
    assert connection.execute("SELECT %s * %s", [30000, 30000]).fetchone() == (900000000,)
    assert connection.execute("SELECT DATE '2026-01-01' + INTERVAL %s DAY", [2]).fetchone() == (dt.date(2026, 1, 3),)
    fails(lambda: connection.execute("SET dt.args.x = %s", [None]), psycopg.Error, "is NULL")
    key = uuid.uuid4()
    query = "SELECT %s AS a, ARRAY[1, 2] AS b, TIMESTAMP '2026-01-02 00:00:00' - %s AS c, %s AS d"
    found = connection.execute(query, [key, dt.timedelta(days=1), AT.time()]).fetchone()
    assert found == (str(key), [1, 2], dt.datetime(2026, 1, 1), AT.time()), found
    fails(lambda: connection.execute("SELECT %s", [[1, 2]]), psycopg.NotSupportedError, "not supported")


def prepared_statements_and_pipelines_work(connection):
    for number in range(8):
        assert connection.execute("SELECT %s + 1", [number], prepare=True).fetchone() == (number + 1,)
    connection.execute("CREATE TABLE many (n INT)")
    connection.cursor().executemany("INSERT INTO many VALUES (%s)", [[number] for number in range(5)])
    assert list(connection.cursor().stream("SELECT n FROM many ORDER BY n")) == [(n,) for n in range(5)]


def partitions_refresh_side_by_side(connection):
    connection.execute("""
        CREATE TABLE sales AS SELECT 'p' || (value % 6) AS pt, value AS n FROM generate_series(1, 600);
        CREATE DYNAMIC TABLE daily PARTITIONED BY (pt) AS
        SELECT pt, count(*) AS n FROM sales WHERE pt = SESSION_CONFIGS()['dt.args.pt'] GROUP BY pt""")
    together = threading.Barrier(6)

    def refresh(number):
        partition = f"p{number}"
        with psycopg.connect(URL) as own:
            own.execute("SET dt.args.pt = %s", [partition])
            together.wait()
            first = own.execute("REFRESH DYNAMIC TABLE daily PARTITION (pt = %s)", [partition]).fetchone()
            again = own.execute(
                f"SET dt.args.pt = {partition}; REFRESH DYNAMIC TABLE daily PARTITION (pt = 'p{number}')"
            )
            again.nextset()
            return first[2], again.fetchone()[2]

    assert list(ThreadPoolExecutor(6).map(refresh, range(6))) == [("full", "incremental")] * 6
    assert connection.execute("SELECT * FROM daily ORDER BY pt").fetchall() == [(f"p{n}", 100) for n in range(6)]
    fails(lambda: connection.execute("REFRESH DYNAMIC TABLE daily PARTITION (pt = 'p1')"), psycopg.Error, "not set")


def a_statement_can_be_cancelled_or_timed_out(connection):
    endless = "SELECT sum(value % 7) FROM generate_series(1, 1000000000000000)"
    done = threading.Event()

    def cancel():
        while not done.wait(0.2):
            connection.cancel_safe()

    canceller = threading.Thread(target=cancel)
    canceller.start()
    fails(lambda: connection.execute(endless), psycopg.errors.QueryCanceled, "user request")
    done.set()
    canceller.join()
    connection.execute("SET statement_timeout = 200")
    fails(lambda: connection.execute(endless), psycopg.errors.QueryCanceled, "timeout")
    connection.execute("RESET statement_timeout")


def a_rollback_does_not_pretend(_):
    with psycopg.connect(URL) as connection:
        warnings = []
        connection.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
        connection.execute("SET 'parallelism.default' = 2")
        assert "no effect" in warnings[0], warnings
        fails(lambda: connection.execute("SELECT nothing"), psycopg.ProgrammingError, "unknown column")
        connection.rollback()
        connection.execute("INSERT INTO many VALUES (9)")
        fails(connection.rollback, psycopg.NotSupportedError, "cannot roll back")
        connection.read_only = True
        fails(lambda: connection.execute("DELETE FROM many"), psycopg.errors.ReadOnlySqlTransaction, "read-only")


with psycopg.connect(URL, autocommit=True) as shared:
    values_survive_in_text_and_in_binary(shared)
    prepared_statements_and_pipelines_work(shared)
    partitions_refresh_side_by_side(shared)
    a_statement_can_be_cancelled_or_timed_out(shared)
    a_rollback_does_not_pretend(shared)
