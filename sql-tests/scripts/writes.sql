-- ON CONFLICT, MERGE, joins in writes, and RETURNING.
CREATE TABLE stock (item text, shop int, n int NOT NULL DEFAULT 0, note text, PRIMARY KEY (item, shop))
CREATE TABLE moves (item text, shop int, n int)
INSERT INTO stock VALUES ('a', 1, 5, 'old'), ('b', 1, 1, NULL) RETURNING *, n * 2 AS twice
INSERT INTO moves VALUES ('a', 1, 2), ('b', 1, -1), ('c', 2, 4), (NULL, 1, 9)
INSERT INTO stock VALUES ('a', 1, 9), ('z', 1, 1), ('z', 1, 2) ON CONFLICT DO NOTHING RETURNING item, n
INSERT INTO stock SELECT 'y', 1, n FROM moves ORDER BY n DESC ON CONFLICT (shop, item) DO NOTHING RETURNING n
INSERT INTO stock AS s (item, shop, n) VALUES ('a', 1, 3), ('x', 1, 3) ON CONFLICT (item, shop) DO UPDATE SET n = s.n + excluded.n RETURNING s.*
INSERT INTO stock VALUES ('a', 1, 1), ('b', 1, 7) ON CONFLICT ON CONSTRAINT stock_pkey DO UPDATE SET (n, note) = (excluded.n, DEFAULT) WHERE stock.n < excluded.n
INSERT INTO stock VALUES ('a', 1, 1), ('a', 1, 2) ON CONFLICT (item, shop) DO UPDATE SET n = 0
INSERT INTO stock VALUES ('q', 1, 1), ('q', 1, 2) ON CONFLICT (item, shop) DO UPDATE SET n = 0
INSERT INTO stock VALUES ('a', 1, 1) ON CONFLICT (item) DO NOTHING
INSERT INTO stock VALUES ('a', 1, 1) ON CONFLICT DO UPDATE SET n = 1
INSERT INTO stock VALUES ('a', 1, 1) ON CONFLICT (item, shop) DO UPDATE SET item = 'b'
INSERT INTO stock VALUES ('a', 1, 1) ON CONFLICT (item, shop) DO UPDATE SET n = NULL
INSERT INTO stock VALUES (NULL, 1, 1) ON CONFLICT DO NOTHING
INSERT INTO moves VALUES ('d', 3, 0) ON CONFLICT DO NOTHING
SELECT * FROM stock ORDER BY 1, 2
MERGE INTO stock s USING moves m ON s.item = m.item AND s.shop = m.shop WHEN MATCHED AND m.n < 0 THEN DELETE WHEN MATCHED THEN UPDATE SET n = s.n + m.n, note = 'merged' WHEN NOT MATCHED AND m.item IS NULL THEN DO NOTHING WHEN NOT MATCHED THEN INSERT (item, shop, n) VALUES (item, shop, n)
SELECT * FROM stock ORDER BY 1, 2
MERGE INTO stock USING moves ON stock.shop = moves.shop WHEN MATCHED THEN UPDATE SET n = 0
MERGE INTO stock USING (VALUES ('n'), ('n')) v (item) ON stock.item = v.item WHEN NOT MATCHED THEN INSERT VALUES (item, 1)
MERGE INTO stock USING moves ON false WHEN MATCHED THEN DELETE WHEN MATCHED THEN DELETE
WITH wanted AS (SELECT 'w' AS item) MERGE INTO moves USING wanted ON moves.item = wanted.item WHEN NOT MATCHED THEN INSERT VALUES (wanted.item, (SELECT max(shop) FROM stock), DEFAULT)
SELECT * FROM moves ORDER BY 1, 2
UPDATE stock SET note = 'moved', n = stock.n - m.n FROM moves m WHERE m.item = stock.item AND m.n > 0 RETURNING stock.item, stock.n
UPDATE stock s SET n = n + 1 FROM moves m WHERE m.shop = s.shop
UPDATE stock s SET n = s.n + 1 FROM moves m WHERE m.shop = s.shop
UPDATE stock SET n = 0 WHERE item = 'a' RETURNING n, (SELECT sum(n) FROM stock)
UPDATE stock SET n = 1 RETURNING 1 / (n - 1)
DELETE FROM moves USING stock s, (SELECT 1 AS shop) one WHERE s.shop = moves.shop AND one.shop = s.shop RETURNING moves.*
WITH gone AS (SELECT item FROM moves) DELETE FROM stock WHERE item IN (SELECT item FROM gone) RETURNING upper(item)
DELETE FROM stock WHERE false RETURNING *
WITH more AS (SELECT 'm' AS item) INSERT INTO stock SELECT item, 9 FROM more
\restart
SELECT * FROM stock ORDER BY 1, 2
SELECT * FROM moves ORDER BY 1, 2
CREATE TABLE numbered (id serial, n int)
INSERT INTO numbered (n) SELECT n FROM generate_series(1, 50000) n ORDER BY n DESC
SELECT count(*) FROM numbered WHERE id + n = 50001
