//! Binds calls of aggregates, of set-returning functions, and of functions whose types follow their arguments.

use datafusion::sql::sqlparser::ast::{
    self, DuplicateTreatment, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments, WindowType,
};
use hopgate_types::{RESERVED, Result, SqlError, SqlState};

use super::casts::UNKNOWN;
use super::select::{CatalogAggregate, Order};
use super::{CatalogBinder, CatalogExpr, CatalogScope, last_parts, values};
use crate::functions::{self, Nulls};
use crate::value::{CatalogValue, TypeClass, unsupported};
use crate::{PgType, Scalar};

/// A call's arguments. `*` counts as no argument.
pub(super) fn arguments(args: &[FunctionArg]) -> Result<Vec<&ast::Expr>> {
    let args = args.iter().filter_map(|arg| match arg {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(Ok(expr)),
        FunctionArg::Unnamed(FunctionArgExpr::Wildcard) => None,
        other => Some(Err(unsupported(format!("the argument {other}")))),
    });
    args.collect()
}

fn no_function(name: &str, args: &[CatalogExpr<'_>]) -> SqlError {
    let kinds: Vec<_> = args.iter().map(|arg| arg.kind.to_string()).collect();
    SqlState::UndefinedFunction.error(format!("function {name}({}) does not exist", kinds.join(", ")))
}

/// The first argument of each row, where it is not NULL.
fn given(rows: &[Vec<CatalogValue>]) -> impl Iterator<Item = &CatalogValue> {
    rows.iter().map(|row| &row[0]).filter(|value| !value.is_null())
}

/// An aggregate's implementation. It takes the arguments of each row, and returns `None` on overflow.
pub(super) type Fold = fn(&[Vec<CatalogValue>]) -> Option<CatalogValue>;

fn aggregate(name: &str, kinds: &[PgType]) -> Option<(PgType, Fold)> {
    let is = |kind: &PgType, class| kind.scalar.class() == class && kind.item().is_none();
    Some(match (name, kinds) {
        ("count", []) => (Scalar::Int8.into(), |rows| Some(rows.len().into())),
        ("count", [_]) => (Scalar::Int8.into(), |rows| Some(given(rows).count().into())),
        ("min", [kind]) => (*kind, |rows| Some(given(rows).min().cloned().into())),
        ("max", [kind]) => (*kind, |rows| Some(given(rows).max().cloned().into())),
        ("bool_and" | "every", [kind]) if is(kind, TypeClass::Bool) => {
            (*kind, |rows| Some(given(rows).min().cloned().into()))
        }
        ("bool_or", [kind]) if is(kind, TypeClass::Bool) => (*kind, |rows| Some(given(rows).max().cloned().into())),
        ("sum", [kind]) if is(kind, TypeClass::Int) => (Scalar::Int8.into(), |rows| {
            let sum = given(rows).map(CatalogValue::int).try_fold(0, i64::checked_add)?;
            Some(given(rows).next().map(|_| sum).into())
        }),
        ("array_agg", [kind]) if !kind.is_array => (kind.scalar.array(), |rows| match rows {
            [] => Some(CatalogValue::Null),
            rows => Some(rows.iter().map(|row| row[0].clone()).collect()),
        }),
        ("string_agg", [a, b]) if is(a, TypeClass::Text) && is(b, TypeClass::Text) => (Scalar::Text.into(), |rows| {
            let parts = rows.iter().filter(|row| !row[0].is_null()).flat_map(|row| [row[1].text(), row[0].text()]);
            Some(given(rows).next().map(|_| parts.skip(1).collect::<String>()).into())
        }),
        _ => return None,
    })
}

impl<'a> CatalogBinder<'a> {
    pub(super) fn call(&self, call: &ast::Function, scope: &CatalogScope<'_, 'a>) -> Result<CatalogExpr<'a>> {
        let (name, inside) = (last_parts(&call.name).1, CatalogScope { stages: None, ..*scope });
        let list = match &call.args {
            FunctionArguments::None => return self.function(&name, Vec::new()),
            FunctionArguments::Subquery(query) if name == "array" => return self.listed(query, scope),
            FunctionArguments::List(list) if call.within_group.is_empty() => list,
            _ => return Err(unsupported(call)),
        };
        let (args, register) = (self.exprs(arguments(&list.args)?, scope)?, self.register());
        let misplaced = || SqlState::GroupingError.error(format!("{name} is not allowed in this place"));
        let stages = || scope.stages.map(|stages| stages.borrow_mut()).ok_or_else(misplaced);
        let is_distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
        if let Some(over) = &call.over {
            let (WindowType::WindowSpec(over @ ast::WindowSpec { window_name: None, .. }), "row_number") =
                (over, &*name)
            else {
                return Err(unsupported(call));
            };
            let (partition, order) =
                (self.exprs(&over.partition_by, scope)?, Order::new(&over.order_by, |it| self.expr(it, scope))?);
            stages()?.numbers.push((register.clone(), partition, order));
            return Ok(CatalogExpr::column(Scalar::Int8.into(), &register, 0));
        }
        if let Some((kind, fold)) = aggregate(&name, &args.iter().map(|arg| arg.kind).collect::<Vec<_>>()) {
            if stages()?.aggregates.iter().any(|(inner, _)| args.iter().any(|arg| arg.uses.contains(&inner.id))) {
                return Err(SqlState::GroupingError.error("an aggregate cannot be inside another"));
            }
            let order = match list.clauses.as_slice() {
                [] if is_distinct => Order::ascending(args.clone()),
                [] => Order::default(),
                [FunctionArgumentClause::OrderBy(order)] => Order::new(order, |it| self.expr(it, &inside))?,
                _ => return Err(unsupported(call)),
            };
            let always = || Ok(CatalogExpr::constant(Scalar::Bool, true.into()));
            let filter = call.filter.as_ref().map_or_else(always, |it| self.condition(it, &inside))?;
            stages()?.aggregates.push((register.clone(), CatalogAggregate { args, filter, order, is_distinct, fold }));
            return Ok(CatalogExpr::column(kind, &register, 0));
        }
        if is_distinct || call.filter.is_some() || !list.clauses.is_empty() {
            return Err(no_function(&name, &args));
        }
        let Some(set) = self.set_function(&name, &args)? else { return self.function(&name, args) };
        if stages()?.sets.iter().any(|(inner, _)| set.uses.contains(&inner.id)) {
            return Err(unsupported("a function that gives a set inside another"));
        }
        let value = CatalogExpr::column(set.kind.scalar.into(), &register, 0);
        stages()?.sets.push((register, set));
        Ok(value)
    }

    /// Binds a set-returning function as an array of its values. `None` if `name` is not such a function.
    pub(super) fn set_function(&self, name: &str, args: &[CatalogExpr<'a>]) -> Result<Option<CatalogExpr<'a>>> {
        let run = self.run;
        let of_array = |kind: Scalar, each: fn(&CatalogValue, i64, i64) -> CatalogValue| {
            CatalogExpr::strict(kind.array(), vec![args[0].clone()], move |it| {
                Ok(it[0]
                    .items()
                    .iter()
                    .zip(1..)
                    .map(|(item, number)| each(item, number, it[0].first_index()))
                    .collect())
            })
        };
        Ok(Some(match (name, args.len(), args.first().and_then(|first| first.kind.item())) {
            ("unnest", 1, Some(item)) => of_array(item, |item, _, _| item.clone()),
            ("generate_subscripts", 2, Some(_)) => {
                of_array(Scalar::Int4, |_, number, first| (first + number - 1).into())
            }
            ("_pg_expandarray", 1, Some(item)) if item.class() == TypeClass::Int => {
                of_array(Scalar::Record, |item, number, _| [item.clone(), number.into()].into_iter().collect())
            }
            ("generate_series", 2 | 3, None) => {
                let (kind, args) = self.unify(args.into())?;
                if kind.scalar.class() != TypeClass::Int {
                    return Err(no_function(name, &args));
                }
                CatalogExpr::strict(kind.scalar.array(), args, move |it| {
                    let (first, last, step) =
                        (i128::from(it[0].int()), i128::from(it[1].int()), it.get(2).map_or(1, CatalogValue::int));
                    let steps = (last - first).checked_div(step.into());
                    let steps = steps.ok_or_else(|| SqlState::InvalidParameterValue.error("the step cannot be 0"))?;
                    let count = if (last - first) * i128::from(step.signum()) < 0 { 0 } else { steps + 1 };
                    run.spend(usize::try_from(count * 32).unwrap_or(usize::MAX))?;
                    Ok((0..count).map(|index| (first + index * i128::from(step)) as i64).collect())
                })
            }
            ("pg_get_keywords", 0, _) => CatalogExpr::constant(Scalar::Text.array(), RESERVED.split(' ').collect()),
            _ => return Ok(None),
        }))
    }

    pub(super) fn function(&self, name: &str, args: Vec<CatalogExpr<'a>>) -> Result<CatalogExpr<'a>> {
        let run = self.run;
        if let Some(expr) = self.generic(name, &args)? {
            return Ok(expr);
        }
        let fitted = functions::named(name, args.len()).find_map(|function| {
            let kinds = function.takes.iter().chain(std::iter::repeat(&UNKNOWN));
            let args = args.iter().zip(kinds).map(|(arg, kind)| match kind.scalar {
                Scalar::Unknown if kind.is_array => {
                    arg.kind.item().map(|_| self.cast(arg.clone(), Scalar::Text.array()))
                }
                Scalar::Unknown => Some(self.cast(arg.clone(), Scalar::Text.into())),
                _ => self.coerce(arg.clone(), *kind).ok(),
            });
            Some((function, args.collect::<Option<Vec<_>>>()?))
        });
        let (function, args) = fitted.ok_or_else(|| no_function(name, &args))?;
        let compute =
            move |args: &[CatalogValue]| (function.compute)(run, args).and_then(|it| run.spend(it.size()).map(|()| it));
        Ok(match function.nulls {
            Nulls::GiveNull => CatalogExpr::strict(function.returns, args, compute),
            Nulls::Count => CatalogExpr::over(function.returns, args, move |args| compute(&values(args)?)),
        })
    }

    fn generic(&self, name: &str, args: &[CatalogExpr<'a>]) -> Result<Option<CatalogExpr<'a>>> {
        let run = self.run;
        let alike = |pick: fn(&[CatalogExpr<'a>]) -> Result<CatalogValue>| {
            self.unify(args.into()).map(|(kind, args)| Some(CatalogExpr::over(kind, args, pick)))
        };
        match (name, args) {
            ("coalesce", [_, ..]) => alike(|args| {
                args.iter()
                    .map(CatalogExpr::get)
                    .find(|it| !matches!(it, Ok(CatalogValue::Null)))
                    .unwrap_or(Ok(CatalogValue::Null))
            }),
            ("nullif", [_, _]) => alike(|args| {
                let (value, other) = (args[0].get()?, args[1].get()?);
                Ok(if value == other { CatalogValue::Null } else { value })
            }),
            ("least", [_, ..]) => alike(|args| Ok(values(args)?.into_iter().min().into())),
            ("greatest", [_, ..]) => {
                alike(|args| Ok(values(args)?.into_iter().filter(|it| !it.is_null()).max().into()))
            }
            ("pg_typeof", [arg]) => Ok(Some(CatalogExpr::constant(Scalar::RegType, arg.kind.oid().into()))),
            ("json_build_object", _) if args.len().is_multiple_of(2) => {
                let kinds: Vec<_> = args.iter().map(|arg| arg.kind).collect();
                Ok(Some(CatalogExpr::over(Scalar::Json, args.into(), move |args| {
                    let json =
                        values(args)?.into_iter().zip(&kinds).map(|(value, kind)| functions::json(run, &value, *kind));
                    let json = json.collect::<Result<Vec<_>>>()?;
                    let object =
                        format!("{{{}}}", json.chunks(2).map(|it| it.join(" : ")).collect::<Vec<_>>().join(", "));
                    run.spend(object.len()).map(|()| object.into())
                })))
            }
            _ => Ok(None),
        }
    }
}
