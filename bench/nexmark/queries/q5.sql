-- Hot items
SELECT counted.auction AS auction, counted.bids AS bids
FROM (
  SELECT auction, COUNT(*) AS bids, window_start AS opens, window_end AS closes
  FROM TABLE(HOP(TABLE bid, DESCRIPTOR(`dateTime`), INTERVAL '2' SECOND, INTERVAL '10' SECOND))
  GROUP BY auction, window_start, window_end
) AS counted
JOIN (
  SELECT MAX(bids) AS most, opens, closes
  FROM (
    SELECT COUNT(*) AS bids, window_start AS opens, window_end AS closes
    FROM TABLE(HOP(TABLE bid, DESCRIPTOR(`dateTime`), INTERVAL '2' SECOND, INTERVAL '10' SECOND))
    GROUP BY auction, window_start, window_end
  ) AS recounted
  GROUP BY opens, closes
) AS hottest
ON counted.opens = hottest.opens AND counted.closes = hottest.closes AND counted.bids >= hottest.most
