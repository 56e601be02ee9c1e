//! Covariance and correlation, from the count, both means, both sums of squared deviations, and the sum of products.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, StructArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, Float64Type};
use datafusion::error::Result;
use datafusion::functions::core::expr_fn::r#struct;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator};
use hopgate_types::any_arguments;

use crate::one_group::{Grouped, OneGroup, each_counted, one_state, state_by_row};
use crate::{
    AggregateCall, AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, FinalStep, ManualEntry,
    PartialKind, PartialRole, Removal,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[
    AggregateDescriptor {
        names: &["corr"],
        manual: &[ManualEntry::new(&["corr"], Engines::Postgres, "`(y, x)` the correlation")],
        batch: BatchFunction::Own(|| Covariance::Correlation.into()),
        algebra: Algebra::Additive { all: |call| decompose(call, Covariance::Correlation), distinct: None },
    },
    AggregateDescriptor {
        names: &["covar_samp"],
        manual: &[
            ManualEntry::new(&["covar_samp"], Engines::Postgres, "`(y, x)` the covariance of a sample"),
            ManualEntry::new(&["covar"], Engines::Neither, "`(y, x)` as `covar_samp`"),
        ],
        batch: BatchFunction::Own(|| Covariance::Sample.into()),
        algebra: Algebra::Additive { all: |call| decompose(call, Covariance::Sample), distinct: None },
    },
    AggregateDescriptor {
        names: &["covar_pop"],
        manual: &[ManualEntry::new(&["covar_pop"], Engines::Postgres, "`(y, x)` the covariance of a population")],
        batch: BatchFunction::Own(|| Covariance::Population.into()),
        algebra: Algebra::Additive { all: |call| decompose(call, Covariance::Population), distinct: None },
    },
];

static COMOMENTS: PartialKind = PartialKind {
    label: "comoments",
    role: PartialRole::Other,
    of_rows: || Arc::new(Covariance::Comoments.into()),
    merge: || Arc::new(Covariance::Comoments.into()),
    merge_last: None,
    keeps_values: false,
    removal: |_| Removal::Recompute,
    streaming: |_, _| None,
};

fn decompose(call: &AggregateCall<'_>, result: Covariance) -> hopgate_types::Result<Option<Decomposition>> {
    let pair = r#struct([call.argument].into_iter().chain(call.rest).cloned().collect());
    Ok(Some(Decomposition::finished_by(vec![call.partial_of(&COMOMENTS, pair)], FinalStep::Covariance(result))))
}

/// Aggregates two doubles or a pair of them, or merges the results of `Comoments`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Covariance {
    Correlation,
    Sample,
    Population,
    Comoments,
}

const PARTS: [&str; 6] = ["count", "mean_y", "mean_x", "m2_y", "m2_x", "products"];
type Comoment = [f64; PARTS.len()];

fn fields() -> Fields {
    PARTS.iter().map(|name| Field::new(*name, DataType::Float64, true)).collect()
}

/// Reads rows of two doubles, or of comoments. A row with a NULL counts as none.
fn reader(columns: &[ArrayRef]) -> impl Fn(usize) -> Comoment {
    let columns: Vec<_> = columns.iter().map(|column| column.as_primitive::<Float64Type>()).collect();
    move |row| match &columns[..] {
        _ if columns.iter().any(|column| column.is_null(row)) => Comoment::default(),
        [y, x] => {
            // These are NaN for an infinity, and otherwise 0.
            let (of_y, of_x) = (0.0 * y.value(row).abs(), 0.0 * x.value(row).abs());
            [1.0, y.value(row), x.value(row), of_y, of_x, of_y + of_x]
        }
        parts => std::array::from_fn(|part| parts[part].value(row)),
    }
}

/// The pairwise update of Chan, Golub and LeVeque.
fn merged(own: Comoment, other: Comoment) -> Comoment {
    if own[0] == 0.0 || other[0] == 0.0 {
        return if own[0] == 0.0 { other } else { own };
    }
    let (count, dy, dx) = (own[0] + other[0], other[1] - own[1], other[2] - own[2]);
    let (share, weight) = (other[0] / count, own[0] * other[0] / count);
    let sum = |part: usize, a: f64, b: f64| own[part] + other[part] + a * (b * weight);
    [count, own[1] + dy * share, own[2] + dx * share, sum(3, dy, dy), sum(4, dx, dx), sum(5, dy, dx)]
}

impl Covariance {
    fn of(self, [count, _, _, m2_y, m2_x, products]: Comoment) -> Option<f64> {
        match self {
            Self::Correlation => (m2_y != 0.0 && m2_x != 0.0).then(|| {
                // One root rounds less than two, but the product may be out of range.
                let both = m2_y * m2_x;
                (products / if both.is_normal() { both.sqrt() } else { m2_y.sqrt() * m2_x.sqrt() }).clamp(-1.0, 1.0)
            }),
            Self::Sample => (count > 1.0).then(|| products / (count - 1.0)),
            Self::Population | Self::Comoments => (count > 0.0).then(|| products / count),
        }
    }

    /// The result for each row of an array that `Comoments` made.
    pub(crate) fn finish(self, comoments: &ArrayRef) -> ArrayRef {
        let read = reader(comoments.as_struct().columns());
        let results = (0..comoments.len()).map(|row| self.of(read(row)).filter(|_| comoments.is_valid(row)));
        Arc::new(results.collect::<Float64Array>())
    }
}

impl AggregateUDFImpl for Covariance {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Correlation => "corr",
            Self::Sample => "covar_samp",
            Self::Population => "covar_pop",
            Self::Comoments => "comoments",
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(if *self == Self::Comoments { DataType::Struct(fields()) } else { DataType::Float64 })
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(one_state(&args, DataType::Struct(fields())))
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup(ComomentGroups(*self, Vec::new()))))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(ComomentGroups(*self, Vec::new())))
    }
}

struct ComomentGroups(Covariance, Vec<Comoment>);

impl Grouped for ComomentGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.1.resize(groups, Comoment::default());
    }
}

impl GroupsAccumulator for ComomentGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.ensure_groups(total);
        let read = reader(values[0].as_struct_opt().map_or(values, StructArray::columns));
        each_counted(&values[0], filter, |row| self.1[groups[row]] = merged(self.1[groups[row]], read(row)));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.update_batch(states, groups, None, total)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let comoments = self.state(emit)?.swap_remove(0);
        Ok(if self.0 == Covariance::Comoments { comoments } else { self.0.finish(&comoments) })
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let taken = emit.take_needed(&mut self.1);
        let part = |part: usize| Arc::new(Float64Array::from_iter_values(taken.iter().map(|it| it[part]))) as ArrayRef;
        Ok(vec![Arc::new(StructArray::try_new(fields(), (0..PARTS.len()).map(part).collect(), None)?)])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        state_by_row(Self(self.0, Vec::new()), values, filter)
    }

    fn size(&self) -> usize {
        self.1.capacity() * size_of::<Comoment>()
    }
}
