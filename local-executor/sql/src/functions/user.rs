//! A function from CREATE FUNCTION. It stays a call in the plan, so that it is run no more often than it is written.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{
    ColumnarValue, EmptyRelation, Expr, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use hopgate_exec::compile;
use hopgate_types::{Result, SqlState, loses_fraction, type_name};

use super::revisions::{Revisions, add_revisions};
use crate::plan::{Typed, Typer, has_subquery, no_such_function, stored_type};
use crate::{FunctionDefinition, Planner, is_repeatable};

#[derive(Debug, Clone)]
pub struct UserFunction {
    name: String,
    signature: Signature,
    pub(crate) parameters: SchemaRef,
    pub(crate) returns: DataType,
    pub(crate) body: Arc<dyn PhysicalExpr>,
    pub(crate) revisions: Revisions,
    calls: Arc<AtomicU64>,
}

fn fits(from: &DataType, to: &DataType) -> bool {
    let is_alike = from.is_numeric() && to.is_numeric() || from.is_temporal() && to.is_temporal();
    from == to || from.is_null() || from.is_string() && !to.is_nested() || is_alike && !loses_fraction(from, to)
}

impl UserFunction {
    /// Compiles a definition. The function computes in the planner's time zone, and for the planner's role.
    pub fn new(name: &str, definition: &FunctionDefinition, planner: &Planner<'_>) -> Result<Self> {
        let invalid =
            |problem: &str| Err(SqlState::InvalidObjectDefinition.error(format!("function \"{name}\" {problem}")));
        let typer = Typer::new(definition.dialect, planner.settings);
        let typed = |sql: &str| stored_type(sql, &typer.zone);
        let fields = definition.parameters.iter().map(|(name, sql)| Ok(Field::new(name, typed(sql)?, true)));
        let (parameters, returns) =
            (Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?)), typed(&definition.returns)?);
        let schema = Arc::new(DFSchema::try_from(parameters.clone())?);
        let body = planner.expression(&definition.body, definition.dialect, &schema)?;
        let needs_more =
            |it: &Expr| matches!(it, Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Placeholder(_));
        if has_subquery(&body.expr)? || body.expr.exists(|it| Ok(needs_more(it)))? {
            return invalid("can use only its parameters, by their names");
        } else if !fits(&body.data_type, &returns) {
            return invalid(&format!("gives {}, and not {}", type_name(&body.data_type), type_name(&returns)));
        }
        let (body, mut revisions) = (typer.cast(body, &returns)?.expr, Revisions::new());
        add_revisions(&body, &mut revisions)?;
        let volatility = match (definition.is_volatile, is_repeatable(&body)?) {
            (Some(false), false) => return invalid("is not IMMUTABLE: its value depends on more than its arguments"),
            (Some(true), _) | (_, false) => Volatility::Volatile,
            _ => Volatility::Immutable,
        };
        let input = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema: schema.clone() });
        let plan = LogicalPlanBuilder::new(input).project([body.alias("value\u{1f}")])?.build()?;
        let plan = crate::rules::analyze_at(
            plan,
            planner.settings,
            &super::processing_time::processing_time(&planner.settings.zone),
        )?;
        let body = compile(&plan.expressions().swap_remove(0), &schema)?;
        Ok(Self { revisions, ..Self::compiled(name, parameters, returns, body, volatility) })
    }

    pub(crate) fn compiled(
        name: &str,
        parameters: SchemaRef,
        returns: DataType,
        body: Arc<dyn PhysicalExpr>,
        volatility: Volatility,
    ) -> Self {
        let signature =
            if parameters.fields().is_empty() { Signature::nullary } else { Signature::variadic_any }(volatility);
        Self {
            name: name.into(),
            signature,
            parameters,
            returns,
            body,
            revisions: Revisions::new(),
            calls: Arc::default(),
        }
    }

    /// Whether `name` is a built-in function, which CREATE FUNCTION may not redefine.
    pub fn is_built_in(name: &str) -> bool {
        super::catalog::find(name).is_some()
    }

    /// Makes this copy, which was planned for one connection, share the call counter of `stored`.
    pub fn counting_for(self, stored: &Self) -> Self {
        Self { calls: stored.calls.clone(), ..self }
    }

    pub(crate) fn call(self, typer: &Typer, args: Vec<Typed>) -> Result<Typed> {
        let taken = || self.parameters.fields().iter().map(|field| field.data_type());
        if args.len() != taken().len() || !args.iter().zip(taken()).all(|(arg, to)| fits(&arg.data_type, to)) {
            let hint = format!("It takes ({}).", taken().map(type_name).collect::<Vec<_>>().join(", "));
            return Err(no_such_function(&self.name, &args).with_hint(hint));
        }
        let args =
            args.into_iter().zip(taken()).map(|(arg, to)| Ok(typer.cast(arg, to)?.expr)).collect::<Result<_>>()?;
        let returns = self.returns.clone();
        Ok(Typed::new(ScalarUDF::from(self).call(args), returns))
    }

    pub fn is_volatile(&self) -> bool {
        self.signature.volatility == Volatility::Volatile
    }

    /// The number of rows for which the function has been evaluated.
    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }
}

impl PartialEq for UserFunction {
    fn eq(&self, other: &Self) -> bool {
        // In another process each call is decoded into a copy of its own, so compare the definitions too.
        Arc::ptr_eq(&self.calls, &other.calls)
            || self.name == other.name
                && self.signature == other.signature
                && self.parameters == other.parameters
                && self.body.eq(&other.body)
    }
}

impl Eq for UserFunction {}

impl Hash for UserFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for UserFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        self.calls.fetch_add(call.number_rows as u64, Ordering::Relaxed);
        let columns = call.args.into_iter().map(|arg| arg.into_array(call.number_rows)).collect::<Result<_, _>>()?;
        let rows = RecordBatchOptions::new().with_row_count(Some(call.number_rows));
        let value = self.body.evaluate(&RecordBatch::try_new_with_options(self.parameters.clone(), columns, &rows)?)?;
        value.into_array(call.number_rows).map(ColumnarValue::Array)
    }
}
