-- Monitor new users
SELECT joined.id AS id, joined.name AS name, joined.opens AS opens
FROM (
  SELECT id, name, window_start AS opens, window_end AS closes
  FROM TABLE(TUMBLE(TABLE person, DESCRIPTOR(`dateTime`), INTERVAL '10' SECOND))
  GROUP BY id, name, window_start, window_end
) AS joined
JOIN (
  SELECT seller, window_start AS opens, window_end AS closes
  FROM TABLE(TUMBLE(TABLE auction, DESCRIPTOR(`dateTime`), INTERVAL '10' SECOND))
  GROUP BY seller, window_start, window_end
) AS selling
ON joined.id = selling.seller AND joined.opens = selling.opens AND joined.closes = selling.closes
