CREATE TABLE clicks (k STRING, n BIGINT, ts TIMESTAMP(3), seen AS PROCTIME(), WATERMARK FOR ts AS ts);
CREATE TABLE names (k STRING PRIMARY KEY NOT ENFORCED, name STRING);
CREATE TABLE lines (line STRING PRIMARY KEY NOT ENFORCED);
CREATE FUNCTION twice(x BIGINT) RETURNS BIGINT RETURN x * 2;
INSERT INTO names VALUES ('b', 'old'), ('c', 'third');
INSERT INTO names VALUES ('b', 'second');
INSERT INTO clicks VALUES ('a', 1, '2022-08-01 10:00:00'), ('a', 2, '2022-08-01 10:01:00');
SET 'execution.runtime-mode' = 'streaming';
SET 'pipeline.name' = 'all';
INSERT INTO lines
SELECT 'total ' || k || ' ' || SUM(twice(n)) || ' ' || COUNT(DISTINCT n) || ' ' || MIN(n) FROM clicks GROUP BY k
UNION ALL SELECT 'hour ' || SUM(n) FROM TUMBLE(TABLE clicks, DESCRIPTOR(ts), INTERVAL '1' HOUR) GROUP BY window_start, window_end
UNION ALL SELECT 'session ' || SUM(n) FROM clicks GROUP BY SESSION(ts, INTERVAL '5' MINUTES)
UNION ALL SELECT 'top ' || n FROM (SELECT n, ROW_NUMBER() OVER (PARTITION BY k ORDER BY n DESC) AS place FROM clicks) WHERE place <= 2
UNION ALL SELECT 'over ' || SUM(n) OVER (PARTITION BY k ORDER BY ts) FROM clicks
UNION ALL SELECT 'join ' || x.n || ' ' || y.n FROM clicks x JOIN clicks y ON x.n * 2 = y.n
UNION ALL SELECT /*+ LOOKUP('table'='names', 'retry-predicate'='lookup_miss', 'retry-strategy'='fixed_delay', 'fixed-delay'='100 ms', 'max-attempts'='1000000') */
  'name ' || c.n || ' ' || name FROM clicks c JOIN names FOR SYSTEM_TIME AS OF c.seen ON c.k = names.k;
STOP JOB 'all';
