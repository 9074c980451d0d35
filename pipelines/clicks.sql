-- One source, two tables: all of its events by day, and a row for each tag of a purchase.

CREATE CATALOG IF NOT EXISTS files WITH ('type' = 'filesystem', 'path' = 'data');

-- `at` keeps its declared type, so an event whose time does not parse goes to clicks__rejected.
CREATE TABLE IF NOT EXISTS clicks (at TIMESTAMP) PARTITIONED BY (day)
AS TABLE files.web.clicks ADD COLUMN (day AS CAST(at AS DATE));

CREATE TABLE IF NOT EXISTS bought_tags AS
SELECT c.user_id, c.device.os, tag
FROM files.web.clicks AS c CROSS JOIN UNNEST(c.tags) AS t (tag)
WHERE c.kind = 'buy';

SELECT day, count(*) AS clicks FROM clicks GROUP BY day ORDER BY day;
SELECT * FROM bought_tags ORDER BY user_id, tag;
SELECT payload, error FROM clicks__rejected;
