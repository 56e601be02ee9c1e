//! The logical node that answers a subquery for each row of its input.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, Operator, UserDefinedLogicalNodeCore};

/// How the outer query uses a subquery's rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd)]
pub(crate) enum SubqueryKind {
    /// A scalar subquery: the value of its only row, or NULL.
    Value,
    Exists,
    /// Whether the comparison holds for any row. IN is `= ANY`, and ALL is NOT ANY of the opposite.
    Any(Operator),
    /// All rows, each joined to the outer row, as with LATERAL.
    Rows {
        is_outer: bool,
    },
}

/// Evaluates a subquery for each input row. The output has the input's columns, and then the answer, or with
/// [`SubqueryKind::Rows`] the subquery's columns.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Apply {
    pub(crate) input: LogicalPlan,
    /// The decorrelated subquery. It reads the domain, and its last column is the number of the domain's row.
    pub(super) rows: LogicalPlan,
    pub(super) question: SubqueryKind,
    /// The subquery is evaluated only for the rows for which this condition is true.
    pub(super) guard: Expr,
    /// The columns of the domain.
    pub(super) arguments: Vec<Expr>,
    /// The values that ANY compares.
    pub(super) probes: Vec<Expr>,
    answer: String,
    schema: DFSchemaRef,
}

impl Apply {
    pub(super) fn plan(
        [input, rows]: [LogicalPlan; 2],
        question: SubqueryKind,
        guard: Expr,
        [arguments, probes]: [Vec<Expr>; 2],
        answer: String,
    ) -> Result<LogicalPlan> {
        let node = Self { schema: input.schema().clone(), input, rows, question, guard, arguments, probes, answer };
        Ok(node.with_schema()?.into_plan())
    }

    fn with_schema(self) -> Result<Self> {
        let nullable = |field: &Arc<Field>| Arc::new(field.as_ref().clone().with_nullable(true));
        let answer = |data_type: &DataType| vec![(None, Arc::new(Field::new(&self.answer, data_type.clone(), true)))];
        let added = match self.question {
            SubqueryKind::Value => answer(self.rows.schema().field(0).data_type()),
            SubqueryKind::Exists | SubqueryKind::Any(_) => answer(&DataType::Boolean),
            SubqueryKind::Rows { .. } => {
                let own = self.rows.schema().iter().take(self.rows.schema().fields().len() - 1);
                own.map(|(table, field)| (table.cloned(), nullable(field))).collect()
            }
        };
        let fields = self.input.schema().iter().map(|(table, field)| (table.cloned(), field.clone())).chain(added);
        Ok(Self { schema: Arc::new(DFSchema::new_with_metadata(fields.collect(), Default::default())?), ..self })
    }

    pub(crate) fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    pub(crate) fn over(&self, input: LogicalPlan) -> Result<LogicalPlan> {
        Ok(Self { input, ..self.clone() }.with_schema()?.into_plan())
    }

    fn into_plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }
}

impl PartialOrd for Apply {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.answer.partial_cmp(&other.answer).filter(|order| order.is_ne() || self == other)
    }
}

impl UserDefinedLogicalNodeCore for Apply {
    fn name(&self) -> &str {
        "Apply"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input, &self.rows]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        [&self.guard].into_iter().chain(&self.arguments).chain(&self.probes).cloned().collect()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subquery: {:?}", self.question)
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        let mut exprs = exprs.into_iter().map(Expr::unalias);
        let node = Self {
            guard: exprs.next().unwrap_or_default(),
            arguments: exprs.by_ref().take(self.arguments.len()).collect(),
            probes: exprs.collect(),
            rows: inputs.remove(1),
            input: inputs.remove(0),
            question: self.question,
            answer: self.answer.clone(),
            schema: self.schema.clone(),
        };
        node.with_schema()
    }

    /// The subquery keeps all its columns, since they are addressed by position.
    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        let own = outputs.iter().copied().filter(|index| *index < self.input.schema().fields().len());
        Some(vec![own.collect(), (0..self.rows.schema().fields().len()).collect()])
    }
}
