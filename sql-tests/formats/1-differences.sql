CREATE TABLE t (s STRING, opened TIMESTAMP(3), closed TIMESTAMP(3));
CREATE TABLE hashed (k STRING PRIMARY KEY NOT ENFORCED, n BIGINT);
CREATE TABLE longest (s STRING PRIMARY KEY NOT ENFORCED, seconds DOUBLE);
CREATE TABLE ranked (s STRING, place BIGINT, seconds DOUBLE, PRIMARY KEY (s, place) NOT ENFORCED);
INSERT INTO t VALUES ('a', '2022-08-01 11:00:00', '2022-08-02 12:00:00');
SET 'execution.runtime-mode' = 'streaming';
SET 'pipeline.name' = 'hashed';
INSERT INTO hashed SELECT MD5(s), COUNT(*) FROM t GROUP BY MD5(s);
SET 'pipeline.name' = 'longest';
INSERT INTO longest SELECT s, CAST(EXTRACT(EPOCH FROM MAX(closed - opened)) AS DOUBLE) FROM t GROUP BY s;
SET 'pipeline.name' = 'ranked';
INSERT INTO ranked SELECT s, place, CAST(EXTRACT(EPOCH FROM length) AS DOUBLE)
FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY s ORDER BY closed) AS place FROM (SELECT s, closed, closed - opened AS length FROM t))
WHERE place <= 2;
RESET ALL;
\! sleep 3
STOP JOB 'hashed';
STOP JOB 'longest';
STOP JOB 'ranked';
