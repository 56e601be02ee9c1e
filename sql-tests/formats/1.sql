-- The statements that made the data directory `1`.
CREATE DATABASE shop;
CREATE TABLE shop.orders (
  site STRING NOT NULL, buyer INT, price DECIMAL(10, 2), paid BOOLEAN, ts TIMESTAMP(3), due AS ts + INTERVAL '1' DAY,
  WATERMARK FOR ts AS ts - INTERVAL '5' SECOND
);
CREATE VIEW shop.european AS SELECT * FROM shop.orders WHERE site = 'eu';
INSERT INTO shop.orders VALUES
  ('eu', 1, 1.50, true, '2022-08-01 11:01:00'), ('eu', 3, 2.50, false, '2022-08-01 11:02:00'),
  ('us', 4, 10.00, false, '2022-08-01 11:07:00.25'), ('us', 9, 99.00, true, '2022-08-01 13:00:00');
CREATE PROJECTION shop.by_site WITH ('max-lag' = '1 h') AS
SELECT window_end, site, COUNT(*), SUM(price), MIN(ts), COUNT(DISTINCT buyer), VAR_POP(buyer), MEDIAN(price), BOOL_OR(paid)
FROM TABLE(HOP(TABLE shop.orders, DESCRIPTOR(ts), INTERVAL '5' MINUTES, INTERVAL '20' MINUTES))
GROUP BY window_end, site;
ALTER PROJECTION shop.by_site REFRESH;
ALTER PROJECTION shop.by_site SUSPEND;
INSERT INTO shop.orders VALUES ('us', 4, 2.50, false, '2022-08-01 11:08:00');
DELETE FROM shop.orders WHERE buyer = 9;
