//! Calls of scalar functions: choosing an overload, and casting the arguments for it.

use hopgate_types::{is_json, map_leaves};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::type_coercion::functions::{UDFCoercionExt, fields_with_udf};
use datafusion::logical_expr::{ReturnFieldArgs, ScalarUDF};
use hopgate_exec::function::{Arg, ResultTyping, ScalarDefinition};
use hopgate_types::time::SECOND;
use hopgate_types::{Result, SqlError, SqlState, can_cast, type_name};

use super::common::Purpose;
use super::{Typed, Typer};
use crate::functions::{FunctionEntry, Overload, catalog, library};

pub(crate) fn no_such_function(name: &str, args: &[Typed]) -> SqlError {
    let types: Vec<_> = args.iter().map(|arg| type_name(&arg.data_type)).collect();
    let error = SqlState::UndefinedFunction.error(format!("function {name}({}) does not exist", types.join(", ")));
    match catalog::find(name) {
        Some(entry) => error.with_hint(format!("{name}{}.", entry.summary.replace('`', ""))),
        None => error.suggesting(name, catalog::names()),
    }
}

fn as_text(data_type: &DataType) -> DataType {
    if is_json(data_type) { DataType::Utf8 } else { data_type.clone() }
}

fn fields_of(args: &[Typed]) -> Vec<FieldRef> {
    args.iter().map(|arg| Arc::new(Field::new("", arg.data_type.clone(), true))).collect()
}

fn literals_of(args: &[Typed]) -> Vec<Option<&ScalarValue>> {
    args.iter().map(|arg| arg.expr.as_literal()).collect()
}

impl Typer {
    /// A call of the catalog's scalar function of this name.
    pub(crate) fn function(&self, name: &str, args: &[Typed]) -> Result<Typed> {
        if args.iter().any(|arg| matches!(arg.data_type, DataType::Duration(_))) {
            return self
                .function(name, &args.iter().map(|arg| self.as_interval(arg.clone())).collect::<Result<Vec<_>>>()?);
        }
        let value = catalog::find(name).map_or(Ok(None), |entry| self.try_entry(entry, args))?;
        let value = value.ok_or_else(|| no_such_function(name, args))?;
        match (name, args) {
            _ if !self.has_released_types => Ok(value),
            ("sign", [number]) if number.data_type.is_integer() => self.cast(value, &DataType::Float64),
            ("extract" | "date_part", [field, Typed { data_type: DataType::Timestamp(unit, _), .. }])
                if field.text().is_some_and(|it| it.eq_ignore_ascii_case("epoch")) =>
            {
                let digits = (SECOND / hopgate_types::time::tick(*unit)).ilog10();
                self.cast(value, &DataType::Decimal128(19, digits as i8))
            }
            _ => Ok(value),
        }
    }

    fn try_entry(&self, entry: &FunctionEntry, args: &[Typed]) -> Result<Option<Typed>> {
        let mut misfit = None;
        for (overload, dialect) in entry.overloads(self.dialect) {
            let typer = self.under(dialect);
            let call = match overload {
                Overload::Own(definition) => typer.try_call(definition, args),
                Overload::Library(name) => typer.try_library(name, args),
                Overload::Composed(compose) => compose(&typer, args),
                Overload::Sql(takes, sql) => typer.try_sql(takes, sql, args),
                Overload::Aggregate => Ok(None),
            };
            match call {
                Ok(None) => {}
                // A text that is no number may be meant for an overload that takes text.
                Err(error) if error.state == SqlState::InvalidTextRepresentation => _ = misfit.get_or_insert(error),
                decided => return decided,
            }
        }
        misfit.map_or(Ok(None), Err)
    }

    pub(crate) fn call(&self, definition: &'static ScalarDefinition, args: &[Typed]) -> Result<Typed> {
        self.try_call(definition, args)?.ok_or_else(|| no_such_function(definition.name, args))
    }

    /// Builds a call of `definition`, or returns `None` if it does not accept the arguments.
    pub(crate) fn try_call(&self, definition: &'static ScalarDefinition, args: &[Typed]) -> Result<Option<Typed>> {
        let takes = definition.takes;
        if args.len() < definition.required || args.len() > takes.len() && !definition.is_variadic {
            return Ok(None);
        }
        let kinds = || takes.iter().chain(takes.last().into_iter().cycle()).copied().zip(args);
        let Some(item) = self.item_type(kinds()) else { return Ok(None) };
        let Some(types) = kinds().map(|(kind, arg)| self.taken_as(kind, arg, &item)).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let args = args.iter().zip(&types).map(|(arg, to)| self.cast(arg.clone(), to)).collect::<Result<Vec<_>>>()?;
        let returns =
            (definition.returns)(&ResultTyping { types: &types, literals: &literals_of(&args), zone: &self.zone });
        Ok(Some(Typed::new(definition.call(&self.zone, args.into_iter().map(|arg| arg.expr).collect()), returns)))
    }

    fn try_sql(&self, takes: &[Arg], sql: &str, args: &[Typed]) -> Result<Option<Typed>> {
        let kinds = || takes.iter().copied().zip(args);
        let Some(item) = self.item_type(kinds()).filter(|_| takes.len() == args.len()) else { return Ok(None) };
        let Some(types) = kinds().map(|(kind, arg)| self.taken_as(kind, arg, &item)).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let args = args.iter().zip(&types).map(|(arg, to)| self.cast(arg.clone(), to));
        self.sql(sql, &args.collect::<Result<Vec<_>>>()?).map(Some)
    }

    /// The one type of the items of a call's arrays.
    fn item_type<'a>(&self, args: impl Iterator<Item = (Arg, &'a Typed)>) -> Option<DataType> {
        let items = args.filter_map(|(kind, arg)| match (kind, &arg.data_type) {
            (Arg::Array, DataType::List(item)) => {
                Some(Typed::new(datafusion::logical_expr::ident("item"), item.data_type().clone()))
            }
            (Arg::Item, _) => Some(self.as_merged(arg.clone())),
            _ => None,
        });
        let common = self.common_type(&items.collect::<Vec<_>>(), Purpose::Merging).ok()?;
        Some(if common.is_null() { DataType::Utf8 } else { common })
    }

    fn taken_as(&self, kind: Arg, arg: &Typed, item: &DataType) -> Option<DataType> {
        let (given, is_open) = (&arg.data_type, arg.is_untyped());
        match kind {
            Arg::Text => (is_open || given.is_string()).then_some(DataType::Utf8),
            Arg::Integer => (is_open || given.is_integer()).then_some(DataType::Int64),
            Arg::Double => (is_open || given.is_numeric()).then_some(DataType::Float64),
            Arg::Boolean => (is_open || *given == DataType::Boolean).then_some(DataType::Boolean),
            Arg::Bytes => (is_open || given.is_string() || given.is_binary()).then_some(DataType::Binary),
            Arg::Number if is_open => Some(DataType::Float64),
            Arg::Number if !given.is_numeric() => None,
            Arg::Time => match given {
                DataType::Timestamp(..) => Some(given.clone()),
                DataType::Date32 => Some(DataType::Timestamp(TimeUnit::Second, None)),
                _ => (is_open || given.is_string()).then_some(DataType::Timestamp(TimeUnit::Microsecond, None)),
            },
            Arg::Interval => (is_open || given.is_string() || matches!(given, DataType::Interval(_)))
                .then_some(DataType::Interval(IntervalUnit::MonthDayNano)),
            Arg::Array => {
                (is_open || matches!(given, DataType::List(_))).then(|| DataType::new_list(item.clone(), true))
            }
            Arg::Item => Some(item.clone()),
            Arg::Map => matches!(given, DataType::Map(..)).then(|| given.clone()),
            Arg::Any | Arg::Number if given.is_unsigned_integer() => Some(DataType::Int64),
            Arg::Any | Arg::Number if given.is_null() => Some(DataType::Utf8),
            Arg::Any | Arg::Number => Some(given.clone()),
        }
    }

    /// DataFusion's function of this name, or `None` if it does not take the arguments.
    pub(crate) fn try_library(&self, name: &str, args: &[Typed]) -> Result<Option<Typed>> {
        // DataFusion may give any of Arrow's types of text, so a result is JSON only where it is one of the values.
        let passes_values = ["coalesce", "nullif", "nvl", "nvl2", "array_element", "get_field"].contains(&name);
        let is_json_given = args.iter().any(|arg| map_leaves(&arg.data_type, &as_text) != arg.data_type);
        match self.try_udf(library::scalar(name)?.as_ref(), args)? {
            Some(call) if is_json(&call.data_type) && !(passes_values && is_json_given) => {
                self.cast(call, &DataType::Utf8).map(Some)
            }
            Some(call) if !call.data_type.is_null() => self.settled(call).map(Some),
            call => Ok(call),
        }
    }

    pub(crate) fn try_udf(&self, function: &ScalarUDF, args: &[Typed]) -> Result<Option<Typed>> {
        let Some(args) = self.coerced_for(function, args)? else { return Ok(None) };
        let given = ReturnFieldArgs { arg_fields: &fields_of(&args), scalar_arguments: &literals_of(&args) };
        let Ok(returns) = function.return_field_from_args(given) else { return Ok(None) };
        Ok(Some(Typed::new(function.call(args.into_iter().map(|arg| arg.expr).collect()), returns.data_type().clone())))
    }

    /// The arguments in the types that a signature of DataFusion's asks for.
    pub(crate) fn coerced_for(&self, function: &impl UDFCoercionExt, args: &[Typed]) -> Result<Option<Vec<Typed>>> {
        // DataFusion's signatures do not coerce text, but in SQL a literal takes whatever type is wanted.
        let as_null = |arg: &Typed| if arg.is_untyped() { Typed::literal(ScalarValue::Null) } else { arg.clone() };
        let wanted = fields_with_udf(&fields_of(args), function)
            .or_else(|_| fields_with_udf(&fields_of(&args.iter().map(as_null).collect::<Vec<_>>()), function));
        let Ok(wanted) = wanted else { return Ok(None) };
        let args = args.iter().zip(&wanted).map(|(arg, field)| match field.data_type() {
            DataType::Null => Ok(arg.clone()),
            to if *to == arg.data_type => Ok(arg.clone()),
            to if to.is_string() => self.cast(arg.clone(), &DataType::Utf8),
            to if can_cast(&arg.data_type, to) && !to.is_unsigned_integer() => self.cast(arg.clone(), to),
            to => Ok(Typed::new(datafusion::logical_expr::cast(arg.expr.clone(), to.clone()), to.clone())),
        });
        args.collect::<Result<_>>().map(Some)
    }
}
