-- A lookup and a window over one source. Add a late click to its file and run this again: the click's window is corrected.

CREATE TABLE IF NOT EXISTS web_clicks (user_id BIGINT, kind STRING, at TIMESTAMP, seen AS PROCTIME())
WITH ('connector' = 'filesystem', 'path' = 'data/web/clicks', 'format' = 'json');

CREATE TABLE IF NOT EXISTS plans (PRIMARY KEY (user_id) NOT ENFORCED) AS
SELECT * FROM (VALUES (1, 'pro'), (2, 'free')) AS p (user_id, plan);

CREATE TABLE IF NOT EXISTS hourly AS
SELECT c.window_start, p.plan, count(*) AS clicks, count(*) FILTER (WHERE c.kind = 'buy') AS purchases
FROM TABLE(TUMBLE(TABLE web_clicks, DESCRIPTOR(at), INTERVAL '1' HOUR)) AS c
LEFT JOIN plans FOR SYSTEM_TIME AS OF c.seen AS p ON c.user_id = p.user_id
GROUP BY c.window_start, c.window_end, p.plan;

SELECT * FROM hourly ORDER BY window_start, plan;
