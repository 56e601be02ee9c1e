//! DELETE, UPDATE and INSERT … SELECT.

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
        let sql = match self.random.u32(..7) {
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
        Statement { target: Some(table), ..Statement::new(sql) }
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
