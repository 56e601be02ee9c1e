-- JSON.
CREATE TABLE docs (id int, j json, b jsonb)
INSERT INTO docs SELECT id, t::json, t::jsonb FROM (VALUES (1, '{"a": {"b": [1, 2.50, "x"]}, "n": null, "s": "é\n"}'), (2, '[1, {"a": 2}, null]'), (3, '"a"'), (4, NULL), (5, '{"s": "t", "a": 1, "a": 2}')) v (id, t)
SELECT id, j -> 'a', j ->> 's', j -> 1, j ->> -1, j #> '{a,b,1}', j #>> '{a,b,2}', json_typeof(j) FROM docs ORDER BY id
SELECT id, b, b -> 'a', b ->> 'n', b -> 'n', b #>> ARRAY['a', 'b'], b['a']['b'], jsonb_typeof(b -> 'a') FROM docs ORDER BY id
SELECT id, b ? 'a', b ?| ARRAY['s', 'z'], b ?& ARRAY['s', 'n'], b @> '{"a": {"b": [1]}}', '[1]' <@ b FROM docs ORDER BY id
SELECT id, b || '{"z": 1}', b - 'a', b #- '{a,b,0}', jsonb_set(b, '{a}', '5'), jsonb_strip_nulls(b) FROM docs WHERE id IN (1, 5) ORDER BY id
SELECT jsonb_pretty(b), jsonb_array_length(b #> '{a,b}'), jsonb_extract_path_text(b, 'a', 'b', '0'), json_extract_path(j, 'a') FROM docs WHERE id = 1
SELECT b ->> 's', count(*), sum((b ->> 'a')::int) FILTER (WHERE id = 5) FROM docs GROUP BY 1 ORDER BY 1
SELECT (b -> 'a')::int + 1 FROM docs WHERE id = 5
SELECT id FROM docs WHERE b = '{"a": 2.0, "s": "t"}'
SELECT count(DISTINCT b) FROM docs
SELECT e.key, e.value FROM docs, jsonb_each(b) e WHERE id = 1 ORDER BY 1
SELECT * FROM json_each_text('{"a": "x", "b": [1], "c": null}')
SELECT v FROM docs, jsonb_array_elements(b) v WHERE id = 2
SELECT jsonb_array_elements_text('[1, "a", null]'), jsonb_object_keys('{"b": 1, "a": 2}')
SELECT jsonb_array_length('{}')
SELECT json_build_object('a', 1, 'b', ARRAY[1.5, NULL], 'c', DATE '2024-01-02'), jsonb_build_object('z', true, 'a', 'q"'), json_build_array(1, 'a', NULL)
SELECT to_json('a'::text), to_jsonb(TIMESTAMP '2024-01-02 03:04:05.5'), array_to_json(ARRAY[1, 2]), row_to_json(d) FROM (SELECT 1 AS a, 'x' AS b) d
SELECT json_agg(id ORDER BY id), jsonb_agg(b ORDER BY id), jsonb_object_agg(id, b -> 's') FROM docs
SELECT '{"a":}'::jsonb

-- Series, recursion and sets.
CREATE TABLE hits (ts timestamp, site text, n int)
INSERT INTO hits VALUES ('2024-01-01 00:10', 'a', 1), ('2024-01-01 02:20', 'a', 3), ('2024-01-01 02:30', 'b', 3), ('2024-01-01 02:30', 'b', 3)
SELECT h, coalesce(sum(n), 0) FROM generate_series(TIMESTAMP '2024-01-01', '2024-01-01 03:00', '1 hour') h LEFT JOIN hits ON date_trunc('hour', ts) = h GROUP BY h ORDER BY h
SELECT generate_series(1, 3) AS i, site FROM hits WHERE n = 1
WITH RECURSIVE t (n, total) AS (SELECT 1, 1 UNION ALL SELECT n + 1, total + n + 1 FROM t WHERE n < 5) SELECT * FROM t ORDER BY n
CREATE TABLE edges AS SELECT * FROM (VALUES (1, 2), (2, 3), (3, 1), (3, 4), (7, 8)) v (a, b)
WITH RECURSIVE r AS (SELECT 1 AS node UNION SELECT b FROM r JOIN edges ON a = node) SELECT * FROM r ORDER BY 1
WITH RECURSIVE p (node, path) AS (SELECT 1, ARRAY[1] UNION ALL SELECT b, path || b FROM edges, p WHERE a = node AND b <> ALL (path)) SELECT * FROM p ORDER BY 1
WITH RECURSIVE t (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t) SELECT * FROM t LIMIT 3
WITH RECURSIVE t (n) AS (SELECT n FROM t) SELECT * FROM t
WITH RECURSIVE plain AS (SELECT 1 AS n), t (n) AS (SELECT n FROM plain UNION ALL SELECT n + 1 FROM t WHERE n < 3) SELECT a.n, b.n FROM t a JOIN t b ON a.n < b.n ORDER BY 1, 2
SELECT n FROM hits INTERSECT ALL SELECT * FROM (VALUES (3), (3), (NULL)) v ORDER BY 1
SELECT n FROM hits EXCEPT ALL SELECT 3 ORDER BY 1

-- Functions and operators.
SELECT |/ 16.0, ||/ 8.0, @ -5, 'abc' ^@ 'ab', num_nulls(1, NULL), sind(30), cosd(60), tand(45), scale(1.50), min_scale(1.50)
SELECT format('%s and %I or %L, %2$s %%', 'a', 'B c', 'it''s'), format('%5s|%-5s|', 'a', 'b'), quote_ident('select'), quote_ident(''), quote_literal(1), quote_nullable(NULL::text)
SELECT regexp_matches('a1b22', '([a-z])(\d+)', 'g')
SELECT * FROM regexp_split_to_table('a, b,c', ',\s*')
SELECT string_to_table('a|b', '|')
SELECT mode() WITHIN GROUP (ORDER BY n), mode() WITHIN GROUP (ORDER BY site DESC) FROM hits
SELECT (DATE '2024-01-01', DATE '2024-02-01') OVERLAPS (DATE '2024-01-31', INTERVAL '2 days'), (DATE '2024-01-01', DATE '2024-02-01') OVERLAPS (DATE '2024-02-01', DATE '2024-03-01')
SELECT convert_from(convert_to('é', 'UTF8'), 'UTF8'), length(gen_random_uuid()::text)
