-- The catalogs that follow from the others. Their columns are named as in Postgres 15.

CREATE VIEW pg_catalog.pg_tables AS
SELECT nspname AS schemaname, relname AS tablename, pg_get_userbyid(relowner) AS tableowner, NULL::name AS tablespace,
  relhasindex AS hasindexes, false AS hasrules, false AS hastriggers, false AS rowsecurity
FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'r';

CREATE VIEW pg_catalog.pg_views AS
SELECT nspname AS schemaname, relname AS viewname, pg_get_userbyid(relowner) AS viewowner,
  pg_get_viewdef(c.oid) AS definition
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'v';

CREATE VIEW pg_catalog.pg_matviews AS
SELECT nspname AS schemaname, relname AS matviewname, pg_get_userbyid(relowner) AS matviewowner,
  NULL::name AS tablespace, false AS hasindexes, true AS ispopulated, pg_get_viewdef(c.oid) AS definition
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'm';

CREATE VIEW pg_catalog.pg_indexes AS
SELECT nspname AS schemaname, relname AS tablename, conname AS indexname, NULL::name AS tablespace,
  pg_get_indexdef(conindid) AS indexdef
FROM pg_constraint JOIN pg_class c ON c.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace;

CREATE VIEW pg_catalog.pg_user AS
SELECT rolname AS usename, oid AS usesysid, rolcreatedb AS usecreatedb, rolsuper AS usesuper, false AS userepl,
  false AS usebypassrls, rolpassword AS passwd, rolvaliduntil AS valuntil, rolconfig AS useconfig
FROM pg_roles WHERE rolcanlogin;

CREATE VIEW pg_catalog.pg_stat_user_tables AS
SELECT c.oid AS relid, nspname AS schemaname, relname, NULLIF(reltuples::int8, -1) AS n_live_tup, 0::int8 AS n_dead_tup
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'm') AND c.oid >= 16384;

CREATE VIEW information_schema.schemata AS
SELECT current_database() AS catalog_name, nspname AS schema_name, pg_get_userbyid(nspowner) AS schema_owner,
  NULL::name AS default_character_set_catalog, NULL::name AS default_character_set_schema,
  NULL::name AS default_character_set_name, NULL::varchar AS sql_path
FROM pg_namespace;

CREATE VIEW information_schema.tables AS
SELECT current_database() AS table_catalog, nspname AS table_schema, relname AS table_name,
  (CASE WHEN relkind = 'v' THEN 'VIEW' WHEN relpersistence = 't' THEN 'LOCAL TEMPORARY' ELSE 'BASE TABLE' END)::varchar
    AS table_type,
  NULL::name AS self_referencing_column_name, NULL::varchar AS reference_generation,
  NULL::name AS user_defined_type_catalog, NULL::name AS user_defined_type_schema, NULL::name AS user_defined_type_name,
  (CASE WHEN relfilenode > 0 THEN 'YES' ELSE 'NO' END)::varchar AS is_insertable_into, 'NO'::varchar AS is_typed,
  NULL::varchar AS commit_action
FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'v');

CREATE VIEW information_schema.views AS
SELECT current_database() AS table_catalog, schemaname AS table_schema, viewname AS table_name,
  definition::varchar AS view_definition, 'NONE'::varchar AS check_option, 'NO'::varchar AS is_updatable,
  'NO'::varchar AS is_insertable_into
FROM pg_views;

CREATE VIEW information_schema.columns AS
SELECT current_database() AS table_catalog, nspname AS table_schema, relname AS table_name, attname AS column_name,
  attnum::int4 AS ordinal_position, adbin::varchar AS column_default,
  (CASE WHEN attnotnull THEN 'NO' ELSE 'YES' END)::varchar AS is_nullable,
  (CASE WHEN attndims > 0 THEN 'ARRAY' ELSE format_type(atttypid, NULL) END)::varchar AS data_type,
  NULL::int4 AS character_maximum_length, NULL::int4 AS character_octet_length,
  CASE WHEN typname IN ('int2', 'int4', 'int8') THEN attlen * 8 WHEN typname = 'float4' THEN 24
    WHEN typname = 'float8' THEN 53 WHEN typname = 'numeric' THEN atttypmod / 65536 END AS numeric_precision,
  CASE WHEN typname = 'numeric' THEN 10 WHEN typname ~ '^(int|float)[248]$' THEN 2 END AS numeric_precision_radix,
  CASE WHEN typname = 'numeric' THEN atttypmod % 65536 - 4 WHEN typname ~ '^int[248]$' THEN 0 END AS numeric_scale,
  CASE WHEN typname = 'date' THEN 0 WHEN typname ~ '^time' THEN COALESCE(NULLIF(atttypmod, -1), 6) END
    AS datetime_precision,
  NULL::varchar AS interval_type, NULL::int4 AS interval_precision,
  NULL::name AS character_set_catalog, NULL::name AS character_set_schema, NULL::name AS character_set_name,
  NULL::name AS collation_catalog, NULL::name AS collation_schema, NULL::name AS collation_name,
  NULL::name AS domain_catalog, NULL::name AS domain_schema, NULL::name AS domain_name,
  current_database() AS udt_catalog, 'pg_catalog'::name AS udt_schema, typname AS udt_name,
  attnum::varchar AS dtd_identifier, 'NO'::varchar AS is_self_referencing,
  (CASE WHEN attidentity = '' THEN 'NO' ELSE 'YES' END)::varchar AS is_identity,
  (CASE attidentity WHEN 'a' THEN 'ALWAYS' WHEN 'd' THEN 'BY DEFAULT' END)::varchar AS identity_generation,
  'NEVER'::varchar AS is_generated, NULL::varchar AS generation_expression,
  (CASE WHEN relfilenode > 0 THEN 'YES' ELSE 'NO' END)::varchar AS is_updatable
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
  JOIN pg_attribute ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid
  LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
WHERE relkind IN ('r', 'v');

CREATE VIEW information_schema.table_constraints AS
SELECT current_database() AS constraint_catalog, nspname AS constraint_schema, conname AS constraint_name,
  current_database() AS table_catalog, nspname AS table_schema, relname AS table_name,
  'PRIMARY KEY'::varchar AS constraint_type, 'NO'::varchar AS is_deferrable, 'NO'::varchar AS initially_deferred,
  'NO'::varchar AS enforced
FROM pg_constraint JOIN pg_class c ON c.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace;

CREATE VIEW information_schema.key_column_usage AS
SELECT current_database() AS constraint_catalog, nspname AS constraint_schema, conname AS constraint_name,
  current_database() AS table_catalog, nspname AS table_schema, relname AS table_name, attname AS column_name,
  array_position(conkey, attnum) AS ordinal_position, NULL::int4 AS position_in_unique_constraint
FROM pg_constraint JOIN pg_class c ON c.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace
  JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey);

CREATE VIEW information_schema.constraint_column_usage AS
SELECT table_catalog, table_schema, table_name, column_name, constraint_catalog, constraint_schema, constraint_name
FROM information_schema.key_column_usage;

CREATE VIEW information_schema.role_table_grants AS
SELECT * FROM information_schema.table_privileges;
