CREATE TABLE wide (id BIGINT, doc STRING);
CREATE TABLE numbers (i BIGINT)
WITH ('connector' = 'datagen', 'fields.i.kind' = 'sequence', 'fields.i.start' = '0', 'fields.i.end' = '999');
INSERT INTO wide SELECT i, repeat('x', 300000) FROM numbers;
INSERT INTO wide SELECT i, repeat('x', 300000) FROM numbers;
INSERT INTO wide SELECT i, repeat('x', 300000) FROM numbers;
INSERT INTO wide SELECT i, repeat('x', 300000) FROM numbers;
INSERT INTO wide SELECT i, repeat('x', 300000) FROM numbers;
INSERT INTO wide SELECT i, repeat('x', 300000) FROM numbers;
INSERT INTO wide SELECT i, repeat('x', 300000) FROM numbers;
INSERT INTO wide SELECT i, repeat('x', 300000) FROM numbers;
CREATE TABLE cased (r ROW<"É" INT, "é" INT>);
INSERT INTO cased VALUES (ROW(1, 2));
\! sleep 20
