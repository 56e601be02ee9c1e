-- What each client's test finds on its server.
CREATE SCHEMA shop;
CREATE TABLE shop.orders (id BIGINT NOT NULL, site STRING, price DECIMAL(10, 2), ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
INSERT INTO shop.orders VALUES (1, 'eu', 9.99, '2022-08-01 11:00:00'), (2, 'us', 5.00, '2022-08-01 11:30:00');
CREATE VIEW shop.large AS SELECT id, price FROM shop.orders WHERE price > 9;
CREATE PROJECTION shop.by_site AS SELECT site, COUNT(*) AS orders FROM shop.orders GROUP BY site;
ALTER PROJECTION shop.by_site REFRESH;
CREATE TABLE shop.sites (site STRING NOT NULL, name STRING, PRIMARY KEY (site) NOT ENFORCED)
  WITH ('connector' = 'filesystem', 'path' = 'sites.csv', 'format' = 'csv');
CREATE TABLE kinds (
  a TINYINT, b SMALLINT, c INT, d BIGINT, e REAL, f DOUBLE, g DECIMAL(12, 3), h BOOLEAN, i STRING, j BYTES,
  k DATE, l TIME, m TIMESTAMP(3), n TIMESTAMP_LTZ(6),
  o ARRAY<INT>, p ARRAY<STRING>, q ROW<x INT, y STRING>, r MAP<STRING, DOUBLE>
);
CREATE TABLE numbers (n BIGINT);
