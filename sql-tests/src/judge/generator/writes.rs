//! DELETE, UPDATE, MERGE and INSERT … SELECT, and transactions that define a table.

use super::super::kind::Kind;
use super::super::world::Relation;
use super::queries::Wanted;
use super::scope::Scope;
use super::{Generator, Statement};

impl Generator<'_> {
    pub(super) fn write(&mut self) -> Statement {
        let index = self.pick(&[0, 0, 0, 1, 1, 2]);
        let table = self.world.tables[index].clone();
        let (target, scope) = if self.one_in(3) {
            self.aliased_table(&table, &Scope::default())
        } else {
            (table.name.clone(), Scope::of_table(&table, false))
        };
        let sql = match self.random.u32(..10) {
            6..9 => return self.joined_write(table),
            0..3 => format!("DELETE FROM {target} WHERE {}", self.condition(&scope, 1)),
            3..6 => {
                let assignments = self.written_columns(&table).into_iter().map(|(name, kind)| {
                    let is_subquery = kind.is_scalar() && self.may_nest(3);
                    let value =
                        if is_subquery { self.scalar_subquery(kind, &scope) } else { self.expression(kind, &scope, 1) };
                    format!("{name} = {value}")
                });
                let assignments = assignments.collect::<Vec<_>>().join(", ");
                format!("UPDATE {target} SET {assignments}{}", self.where_clause(&scope))
            }
            _ => {
                let (names, kinds): (Vec<_>, Vec<_>) = self.written_columns(&table).into_iter().unzip();
                let query = self.query(&Scope::default(), Wanted::Kinds(&kinds)).sql;
                format!("INSERT INTO {} (id, {}) SELECT 99, * FROM ({query}) a0", table.name, names.join(", "))
            }
        };
        let returning = if self.one_in(3) { " RETURNING *" } else { "" };
        Statement { target: Some(table), ..Statement::new(sql + returning) }
    }

    /// Each row of the table has at most one match, or the write does not depend on which it takes.
    fn joined_write(&mut self, table: Relation) -> Statement {
        let other = self.world.tables[self.random.usize(..3)].clone();
        let (target, own) = self.aliased_table(&table, &Scope::default());
        let (source, theirs) = self.aliased_table(&other, &Scope::default());
        let (id, other_id) = (own.columns[0].sql.clone(), theirs.columns[0].sql.clone());
        let both = Scope { columns: own.columns.iter().chain(&theirs.columns).cloned().collect(), ..own.clone() };
        let (on, condition) = (format!("{id} = {other_id} + {}", self.pick(&[0, 1, 5])), self.condition(&both, 0));
        let (names, values) = self.values_for(&table, &both);
        let sql = match self.random.u32(..4) {
            0 => format!("DELETE FROM {target} USING {source} WHERE {condition} RETURNING {id}"),
            1 => format!("UPDATE {target} SET ({names}) = ROW({values}) FROM {source} WHERE {on} AND ({condition})"),
            _ => {
                let (first, (inserted, given)) =
                    (self.pick(&["DELETE", "DO NOTHING"]), self.values_for(&table, &theirs));
                format!(
                    "MERGE INTO {target} USING {source} ON {on} WHEN MATCHED AND {condition} THEN {first} \
                     WHEN MATCHED THEN UPDATE SET ({names}) = ROW({values}) \
                     WHEN NOT MATCHED AND {} THEN INSERT (id, {inserted}) VALUES ({other_id} + 50, {given})",
                    self.condition(&theirs, 0)
                )
            }
        };
        Statement { target: Some(table), ..Statement::new(sql) }
    }

    /// Some columns and a value for each, both with commas between.
    fn values_for(&mut self, table: &Relation, scope: &Scope) -> (String, String) {
        let (names, kinds): (Vec<_>, Vec<_>) = self.written_columns(table).into_iter().unzip();
        (names.join(", "), kinds.into_iter().map(|kind| self.expression(kind, scope, 0)).collect::<Vec<_>>().join(", "))
    }

    /// Statements that make a table, write to it and change it, in a transaction that is rolled back.
    pub(in super::super) fn definitions(&mut self) -> Vec<Statement> {
        self.begin(0);
        let table = self.world.tables[0].clone();
        let (scope, kind) = (Scope::of_table(&table, false), self.pick(&["TABLE", "TEMP TABLE"]));
        let ((names, values), rows) = (self.values_for(&table, &scope), self.where_clause(&scope));
        let mut script = if self.one_in(3) {
            vec![format!("CREATE {kind} c AS SELECT * FROM t1{rows}")]
        } else {
            let excluded: Vec<_> = names.split(", ").map(|it| format!("{it} = excluded.{it}")).collect();
            let update =
                format!("UPDATE SET {} WHERE c.k IS DISTINCT FROM {}", excluded.join(", "), self.random.u8(..3));
            let action = self.pick(&["NOTHING".into(), update]);
            vec![
                format!("CREATE {kind} c (LIKE t1, PRIMARY KEY (id))"),
                format!("INSERT INTO c SELECT * FROM t1{rows}"),
                format!(
                    "INSERT INTO c (id, {names}) SELECT id + 2, {values} FROM t1 ON CONFLICT (id) DO {action} RETURNING *"
                ),
            ]
        };
        let (column, kind) = self.pick(&table.columns[1..]);
        let default = self.expression(kind, &Scope::default(), 0);
        let mut changes = [
format!("ALTER TABLE c RENAME {column} TO renamed"),
format!("ALTER TABLE c DROP {column}, ADD {column} {}", kind.sql_type()),
format!("ALTER TABLE c ADD added {} DEFAULT ({default})", kind.sql_type()),
"ALTER TABLE c ALTER id TYPE BIGINT, ALTER h TYPE INT, ALTER r TYPE DOUBLE PRECISION, ALTER m TYPE DECIMAL(14, 3)".into(),
];
        self.random.shuffle(&mut changes);
        script.extend(changes.into_iter().take(1));
        script.extend(
            ["INSERT INTO c (id) VALUES (77)", "ALTER TABLE c RENAME TO d", "SELECT * FROM d"].map(String::from),
        );
        script.into_iter().map(Statement::new).collect()
    }

    /// A few columns, each with the kind of its new value, which at times needs an assignment's cast.
    fn written_columns(&mut self, table: &Relation) -> Vec<(String, Kind)> {
        let mut columns = table.columns[1..].to_vec();
        self.random.shuffle(&mut columns);
        columns.truncate(self.random.usize(1..=2));
        for (_, kind) in &mut columns {
            *kind = match *kind {
                same if !self.one_in(4) => same,
                Kind::Int => Kind::Money,
                Kind::BigInt | Kind::Money => Kind::Quarter,
                Kind::Date => Kind::Timestamp,
                other => other.narrower(),
            };
        }
        columns
    }
}
