-- The statements that made the data directory `1-all`, and the backup of its catalog.
CREATE SCHEMA shop;
CREATE TABLE shop.orders (site STRING, n BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
CREATE TABLE shop.totals (job STRING PRIMARY KEY NOT ENFORCED, total BIGINT);
CREATE TABLE shop.users (id INT, dt DATE) PARTITIONED BY (dt) WITH ('layout' = 'zipper', 'zipper.key' = 'id');
CREATE TABLE shop.numbers (n INT)
WITH ('connector' = 'datagen', 'fields.n.kind' = 'sequence', 'fields.n.start' = '1', 'fields.n.end' = '2');
CREATE VIEW shop.european AS SELECT * FROM shop.orders WHERE site = 'eu';
CREATE FUNCTION shop.twice(x BIGINT) RETURNS BIGINT RETURN x * 2;
CREATE ROLE readers;
CREATE USER reader IN ROLE readers;
ALTER ROLE reader SET TimeZone = 'Asia/Tokyo';
GRANT USAGE ON SCHEMA shop TO readers;
GRANT SELECT ON shop.european TO readers;
INSERT INTO shop.users VALUES (1, '2022-08-01'), (1, '2022-08-02');
INSERT INTO shop.orders VALUES ('eu', 1, '2022-08-01 10:00:00'), ('us', 2, '2022-08-01 11:00:00');
CREATE PROJECTION shop.by_site AS SELECT FLOOR(ts TO HOUR), site, SUM(n) FROM shop.orders GROUP BY 1, 2;
ALTER PROJECTION shop.by_site REFRESH;
SET 'execution.runtime-mode' = 'streaming';
SET 'pipeline.name' = 'local';
INSERT INTO shop.totals SELECT 'local', SUM(shop.twice(n)) FROM shop.orders;
SET 'pipeline.name' = 'remote';
SET 'state.backend' = 'remote';
INSERT INTO shop.totals SELECT 'remote', SUM(shop.twice(n)) FROM shop.orders;
STOP JOB 'local';
STOP JOB 'remote';
