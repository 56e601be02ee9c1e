//! Joins, as nested loops. Each condition is tested as early as it can be, and an equality uses an index.

use std::rc::Rc;

use hopgate_types::Result;

use super::{BoundRelation, CatalogExpr, ExprForm, Register, UsedRegisters, uses_of};
use crate::run::CatalogRun;

pub(super) struct NestedLoop<'a> {
    over: LoopSource<'a>,
    /// The conditions that the rows must pass.
    conditions: Vec<CatalogExpr<'a>>,
}

enum LoopSource<'a> {
    Scan {
        register: Rc<Register>,
        relation: BoundRelation<'a>,
        /// A column, and the value that it must have.
        key: Option<(usize, CatalogExpr<'a>)>,
    },
    Join {
        sides: Box<[NestedLoop<'a>; 2]>,
        /// Whether a row of the first side is kept, padded with NULLs, when no row of the second matches.
        is_outer: bool,
    },
}

impl<'a> NestedLoop<'a> {
    pub(super) fn scan(register: Rc<Register>, relation: BoundRelation<'a>) -> Self {
        Self { over: LoopSource::Scan { register, relation, key: None }, conditions: Vec::new() }
    }

    pub(super) fn join(first: Self, mut second: Self, is_outer: bool, conditions: Vec<CatalogExpr<'a>>) -> Self {
        let (of_second, of_both) = if is_outer { (conditions, Vec::new()) } else { (Vec::new(), conditions) };
        of_second.into_iter().for_each(|condition| second.require(condition));
        let mut join =
            Self { over: LoopSource::Join { sides: Box::new([first, second]), is_outer }, conditions: Vec::new() };
        of_both.into_iter().for_each(|condition| join.require(condition));
        join
    }

    pub(super) fn registers(&self) -> Vec<Rc<Register>> {
        match &self.over {
            LoopSource::Scan { register, .. } => vec![register.clone()],
            LoopSource::Join { sides, .. } => sides.iter().flat_map(Self::registers).collect(),
        }
    }

    pub(super) fn uses(&self) -> UsedRegisters {
        let own = match &self.over {
            LoopSource::Scan { relation, .. } => relation.uses.clone(),
            LoopSource::Join { sides, .. } => &sides[0].uses() | &sides[1].uses(),
        };
        &own | &uses_of(&self.conditions)
    }

    pub(super) fn require(&mut self, condition: CatalogExpr<'a>) {
        match &mut self.over {
            LoopSource::Join { sides, is_outer } => {
                match sides[1].registers().iter().any(|register| condition.uses.contains(&register.id)) {
                    false => return sides[0].require(condition),
                    true if !*is_outer => return sides[1].require(condition),
                    true => {}
                }
            }
            LoopSource::Scan { register, key, .. } => {
                let ExprForm::Equality(sides) = &condition.form else { return self.conditions.push(condition) };
                for [column, value] in [[&sides[0], &sides[1]], [&sides[1], &sides[0]]] {
                    // As an index key, a value from another row is more selective than a constant.
                    if let ExprForm::Column { register: id, index } = column.form
                        && id == register.id
                        && !value.uses.contains(&id)
                        && key.as_ref().is_none_or(|(_, known)| known.uses.is_empty() && !value.uses.is_empty())
                    {
                        *key = Some((index, value.clone()));
                    }
                }
            }
        }
        self.conditions.push(condition);
    }

    /// Calls `then` with the registers set to each row in turn.
    pub(super) fn each(&self, run: &CatalogRun<'_>, then: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let mut offer = || {
            run.spend(0)?;
            for condition in &self.conditions {
                if !condition.get()?.is_true() {
                    return Ok(());
                }
            }
            then()
        };
        match &self.over {
            LoopSource::Scan { register, relation, key } => {
                let table = (relation.rows)()?;
                let places = match key.as_ref().filter(|_| !table.rows.is_empty()) {
                    Some((column, value)) => table.find(*column, &value.get()?),
                    None => (0..table.rows.len()).collect(),
                };
                places.into_iter().try_for_each(|place| {
                    register.set(Some(table.rows[place].clone()));
                    offer()
                })
            }
            LoopSource::Join { sides, is_outer } => sides[0].each(run, &mut || {
                let mut is_matched = false;
                sides[1].each(run, &mut || {
                    is_matched = true;
                    offer()
                })?;
                if is_matched || !is_outer {
                    return Ok(());
                }
                sides[1].registers().iter().for_each(|register| register.set(None));
                offer()
            }),
        }
    }
}
