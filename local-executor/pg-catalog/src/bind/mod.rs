//! Turns a query's syntax into typed closures. Start with `queries.rs`, and then `select.rs`.
//!
//! Each item of a FROM has a *register*, which holds its current row while the joins loop. A column is a closure that
//! reads a register, so a correlated subquery needs nothing more.

mod calls;
mod casts;
mod expressions;
mod from;
mod joins;
mod operators;
mod queries;
mod select;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::rc::Rc;

use datafusion::sql::sqlparser::ast::{self, Visit, Visitor};
use hopgate_sql::folded;
use hopgate_types::Result;

use crate::run::{CatalogRow, CatalogRun, IndexedRows};
use crate::tables::{self, CatalogTable};
use crate::value::CatalogValue;
use crate::{PgType, Scalar};

pub(crate) struct CatalogBinder<'a> {
    run: &'a CatalogRun<'a>,
    /// Each parameter's type, once it is known, and its value.
    parameters: RefCell<Vec<(Option<PgType>, CatalogValue)>>,
    registers: Cell<usize>,
}

struct Register {
    id: usize,
    /// The current row. `None` reads as all NULL.
    row: RefCell<Option<CatalogRow>>,
}

impl Register {
    fn set(&self, row: Option<CatalogRow>) {
        *self.row.borrow_mut() = row;
    }
}

/// The ids of the registers that an expression or a relation depends on.
type UsedRegisters = BTreeSet<usize>;

/// A bound expression: its type, and a closure that evaluates it over the current rows of the registers.
#[derive(Clone)]
struct CatalogExpr<'a> {
    kind: PgType,
    value: Rc<dyn Fn() -> Result<CatalogValue> + 'a>,
    uses: UsedRegisters,
    form: ExprForm<'a>,
}

/// The shape of an expression, for the index lookups and the parameter typing that need to recognize it.
#[derive(Clone)]
enum ExprForm<'a> {
    Column { register: usize, index: usize },
    Parameter(usize),
    Equality(Rc<[CatalogExpr<'a>; 2]>),
    Other,
}

impl<'a> CatalogExpr<'a> {
    fn new(kind: impl Into<PgType>, uses: UsedRegisters, value: impl Fn() -> Result<CatalogValue> + 'a) -> Self {
        Self { kind: kind.into(), value: Rc::new(value), uses, form: ExprForm::Other }
    }

    fn constant(kind: impl Into<PgType>, value: CatalogValue) -> Self {
        Self::new(kind, UsedRegisters::new(), move || Ok(value.clone()))
    }

    fn column(kind: PgType, register: &Rc<Register>, index: usize) -> Self {
        let (id, register) = (register.id, register.clone());
        let value = move || Ok(register.row.borrow().as_ref().map_or(CatalogValue::Null, |row| row[index].clone()));
        Self { form: ExprForm::Column { register: id, index }, ..Self::new(kind, [id].into(), value) }
    }

    /// An expression over `parts`, which `value` evaluates only as far as it needs them.
    fn over(kind: impl Into<PgType>, parts: Vec<Self>, value: impl Fn(&[Self]) -> Result<CatalogValue> + 'a) -> Self {
        Self::new(kind, uses_of(&parts), move || value(&parts))
    }

    /// An expression that is NULL if any of its parts is NULL.
    fn strict(
        kind: impl Into<PgType>,
        parts: Vec<Self>,
        value: impl Fn(&[CatalogValue]) -> Result<CatalogValue> + 'a,
    ) -> Self {
        Self::over(kind, parts, move |parts| match values(parts)? {
            values if values.contains(&CatalogValue::Null) => Ok(CatalogValue::Null),
            values => value(&values),
        })
    }

    fn get(&self) -> Result<CatalogValue> {
        (self.value)()
    }
}

fn values(parts: &[CatalogExpr<'_>]) -> Result<Vec<CatalogValue>> {
    parts.iter().map(CatalogExpr::get).collect()
}

fn uses_of<'e, 'a: 'e>(parts: impl IntoIterator<Item = &'e CatalogExpr<'a>>) -> UsedRegisters {
    parts.into_iter().flat_map(|part| &part.uses).copied().collect()
}

#[derive(Clone)]
pub(crate) struct BoundRelation<'a> {
    pub(crate) columns: Vec<(String, PgType)>,
    pub(crate) rows: Rc<dyn Fn() -> Result<Rc<IndexedRows>> + 'a>,
    uses: UsedRegisters,
}

impl<'a> BoundRelation<'a> {
    /// A relation that depends on no register is computed only once.
    fn new(
        columns: Vec<(String, PgType)>,
        uses: UsedRegisters,
        rows: impl Fn() -> Result<Rc<IndexedRows>> + 'a,
    ) -> Self {
        let (kept, is_steady) = (OnceCell::<Rc<IndexedRows>>::new(), uses.is_empty());
        let rows = move || match kept.get() {
            Some(table) => Ok(table.clone()),
            None => rows().inspect(|table| _ = is_steady.then(|| kept.set(table.clone()))),
        };
        Self { columns, rows: Rc::new(rows), uses }
    }
}

/// A column that a name can stand for.
#[derive(Clone)]
struct NamedColumn<'a> {
    table: String,
    name: String,
    expr: CatalogExpr<'a>,
    /// Whether USING merged this column with another, so that only its qualified name finds it.
    is_merged: bool,
}

/// The names that an expression can use.
#[derive(Clone, Copy, Default)]
struct CatalogScope<'s, 'a> {
    outer: Option<&'s CatalogScope<'s, 'a>>,
    columns: &'s [NamedColumn<'a>],
    with: &'s [(String, BoundRelation<'a>)],
    /// Collects aggregates, `row_number()` and set-returning calls, if they are allowed here.
    stages: Option<&'s RefCell<select::Stages<'a>>>,
}

impl<'s, 'a> CatalogScope<'s, 'a> {
    fn inner(&'s self) -> Self {
        Self { outer: Some(self), ..Self::default() }
    }

    fn levels(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }
}

impl<'a> CatalogBinder<'a> {
    pub(crate) fn new(run: &'a CatalogRun<'a>, mut parameters: Vec<(Option<PgType>, CatalogValue)>) -> Self {
        // A text parameter takes its type from its context, as a literal does.
        for (kind, _) in &mut parameters {
            kind.take_if(|kind| !kind.is_array && kind.scalar.class() == crate::value::TypeClass::Text);
        }
        Self { run, parameters: parameters.into(), registers: Cell::new(0) }
    }

    pub(crate) fn whole(&self, query: &ast::Query) -> Result<BoundRelation<'a>> {
        self.query(query, &CatalogScope::default())
    }

    pub(crate) fn catalog(&self, catalog: &'static CatalogTable) -> Result<BoundRelation<'a>> {
        let run = self.run;
        match catalog.view() {
            Some(query) => self.whole(query?),
            None => Ok(BoundRelation::new(catalog.columns(), UsedRegisters::new(), move || catalog.rows(run))),
        }
    }

    pub(crate) fn parameter_types(&self) -> Vec<PgType> {
        self.parameters.borrow().iter().map(|(kind, _)| kind.map_or(Scalar::Text.into(), PgType::sent)).collect()
    }

    fn register(&self) -> Rc<Register> {
        self.registers.set(self.registers.get() + 1);
        Rc::new(Register { id: self.registers.get(), row: RefCell::default() })
    }
}

/// The last part of a name, and the one before it.
fn last_parts(name: &ast::ObjectName) -> (Option<String>, String) {
    let mut parts = name.0.iter().rev().filter_map(|part| part.as_ident()).map(folded);
    let last = parts.next().unwrap_or_default();
    (parts.next(), last)
}

pub(crate) fn reads_only_catalogs(query: &ast::Query) -> bool {
    struct SearchPath(Vec<String>);

    impl Visitor for SearchPath {
        type Break = ();

        fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
            self.0.extend(query.with.iter().flat_map(|with| &with.cte_tables).map(|it| folded(&it.alias.name)));
            ControlFlow::Continue(())
        }

        fn pre_visit_table_factor(&mut self, table: &ast::TableFactor) -> ControlFlow<()> {
            let ast::TableFactor::Table { name, args: None, .. } = table else { return ControlFlow::Continue(()) };
            match last_parts(name) {
                (Some(schema), _) if tables::SCHEMAS.contains(&schema.as_str()) => ControlFlow::Continue(()),
                (None, name) if self.0.contains(&name) || tables::find(None, &name).is_some() => {
                    ControlFlow::Continue(())
                }
                _ => ControlFlow::Break(()),
            }
        }
    }

    query.visit(&mut SearchPath(Vec::new())).is_continue()
}
