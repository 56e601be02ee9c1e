-- The statements that made the directory `1-sources`, and the backup of its catalog, in which the sources' places are left open.
-- Each source had the one row ('eu', 1, '2022-08-01 10:00:00'). The projections were then suspended, and the jobs stopped.
CREATE USER ann PASSWORD 'of format 1';
CREATE TABLE files (site STRING, n BIGINT, ts TIMESTAMP(3))
WITH ('connector' = 'filesystem', 'path' = '${FILES}', 'format' = 'csv', 'source.monitor-interval' = '1 s');
CREATE TABLE topic (site STRING, n BIGINT, ts TIMESTAMP(3))
WITH ('connector' = 'kafka', 'properties.bootstrap.servers' = '${BROKER}', 'topic' = 'events', 'format' = 'csv');
CREATE TABLE binlog (site STRING PRIMARY KEY NOT ENFORCED, n BIGINT, ts TIMESTAMP(3))
WITH ('connector' = 'mysql-cdc', 'hostname' = '127.0.0.1', 'port' = '${PORT}', 'username' = 'tester', 'password' = '',
      'database-name' = 'shop', 'table-name' = 'events');
CREATE TABLE totals (job STRING PRIMARY KEY NOT ENFORCED, total BIGINT);
CREATE PROJECTION of_files AS SELECT FLOOR(ts TO HOUR), SUM(n) FROM files GROUP BY 1;
CREATE PROJECTION of_topic AS SELECT FLOOR(ts TO HOUR), SUM(n) FROM topic GROUP BY 1;
SET 'execution.runtime-mode' = 'streaming';
SET 'pipeline.name' = 'files';
INSERT INTO totals SELECT 'files', SUM(n) FROM files;
SET 'pipeline.name' = 'topic';
INSERT INTO totals SELECT 'topic', SUM(n) FROM topic;
SET 'pipeline.name' = 'binlog';
INSERT INTO totals SELECT 'binlog', SUM(n) FROM binlog;
