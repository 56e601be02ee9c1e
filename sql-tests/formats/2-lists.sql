CREATE TABLE visits (name STRING, id BIGINT, price DECIMAL(10, 2), ts TIMESTAMP(3));
INSERT INTO visits VALUES ('a', 1, 1.5, '2000-01-01'), ('b', -9000000000, NULL, '2000-01-01 00:00:00.5'),
  (NULL, NULL, NULL, '2000-01-02'), ('a', 1, 2.5, '2999-01-01'), ('c', 3, 2.5, '2999-01-01');
CREATE PROJECTION daily AS
SELECT CAST(ts AS DATE) AS day, COUNT(DISTINCT name) AS names, COUNT(DISTINCT id) AS ids, COUNT(DISTINCT price) AS prices,
  COUNT(DISTINCT ts) AS times
FROM visits GROUP BY 1;
ALTER PROJECTION daily REFRESH;
ALTER TABLE visits SET ('retention' = '1 s');
-- Wait until the first three rows have expired.
ALTER PROJECTION daily REFRESH;
ALTER PROJECTION daily SUSPEND;
