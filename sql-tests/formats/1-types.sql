CREATE TABLE t (n INT, p DECIMAL(10, 2), ts TIMESTAMP(3));
CREATE TABLE totals (sign DOUBLE, epoch BIGINT, least DOUBLE, total DOUBLE, PRIMARY KEY (sign, epoch) NOT ENFORCED);
INSERT INTO t VALUES (5, 1.25, '2022-08-01 11:00:00');
SET 'execution.runtime-mode' = 'streaming';
SET 'pipeline.name' = 'totals';
INSERT INTO totals SELECT SIGN(n), CAST(MAX(EXTRACT(EPOCH FROM ts)) AS BIGINT), MIN(p + 1), SUM(p::numeric) FROM t GROUP BY SIGN(n);
RESET ALL;
\! sleep 3
STOP JOB 'totals';
