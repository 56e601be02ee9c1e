CREATE TABLE daily (id INT, name STRING, price DECIMAL(5, 2), ok BOOLEAN, at TIMESTAMP(3), tags ARRAY<STRING>, dt DATE) PARTITIONED BY (dt);
INSERT INTO daily VALUES (1, 'ann', 1.5, true, '2022-08-01 10:00:00', ARRAY['a', NULL], '2022-08-01'), (2, 'bob', NULL, NULL, NULL, NULL, '2022-08-02');
CREATE TABLE zipped (id INT, name STRING, price DECIMAL(5, 2), ok BOOLEAN, at TIMESTAMP(3), tags ARRAY<STRING>, dt DATE) PARTITIONED BY (dt)
  WITH ('layout' = 'zipper', 'zipper.key' = 'id');
INSERT INTO zipped SELECT * FROM daily;
APPLY CHANGES INTO zipped PARTITION (dt = '2022-08-04') (id, name) VALUES (3, 'cy');
APPLY CHANGES INTO zipped PARTITION (dt = '2022-08-05') (id, name) VALUES (2, 'rob');
