CREATE TABLE orders (site TEXT, price NUMERIC, ts TIMESTAMP(3));
INSERT INTO orders VALUES (NULL, 19.99, '2022-08-01 11:07:00');
CREATE VIEW by_postgres AS SELECT CONCAT(site, '!') AS site, price FROM orders;
CREATE VIEW by_flink AS SELECT CONCAT(`site`, '!') AS site, price FROM orders;
CREATE PROJECTION by_site AS SELECT site, SUM(price) FROM orders GROUP BY site;
ALTER PROJECTION by_site REFRESH;
ALTER PROJECTION by_site SUSPEND;
