-- A nightly job as a dynamic table with a partition for each day. A scheduler sends the SET and the REFRESH.

CREATE CATALOG IF NOT EXISTS files WITH ('type' = 'filesystem', 'path' = 'data');

CREATE TABLE IF NOT EXISTS visits PARTITIONED BY (day) AS
SELECT user_id, kind, SUBSTR(`at`, 1, 10) AS day FROM files.web.clicks WHERE `at` LIKE '2%';

CREATE DYNAMIC TABLE IF NOT EXISTS daily_visits PARTITIONED BY (day) AS
SELECT count(*) AS visits, count(DISTINCT user_id) AS users, day
FROM visits
WHERE day = SESSION_CONFIGS()['dt.args.day']
GROUP BY day;

-- This one follows each refresh of the days.
CREATE DYNAMIC TABLE IF NOT EXISTS monthly_visits WITH (freshness = 'upstream') AS
SELECT SUBSTR(day, 1, 7) AS month, sum(visits) AS visits FROM daily_visits GROUP BY SUBSTR(day, 1, 7);

-- Backfill a day from before the source began. Writing to a dynamic table warns that the day is off the schedule.
INSERT OVERWRITE daily_visits PARTITION (day = '2025-12-31') VALUES (40, 12);

-- Backfill a day that the source has.
SET dt.args.day = 2026-01-01;
REFRESH DYNAMIC TABLE daily_visits PARTITION (day = '2026-01-01');

-- Today's run. It is full once, and incremental when it is run again.
SET dt.args.day = 2026-01-02;
REFRESH DYNAMIC TABLE daily_visits PARTITION (day = '2026-01-02');

SELECT * FROM monthly_visits ORDER BY month;
