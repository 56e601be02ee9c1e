//! Looks up DataFusion's functions by name. Users can call only the ones that the catalog lists.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};
use hopgate_types::{Result, SqlError};

use super::capped::Capped;

type ByName<F> = LazyLock<HashMap<String, Arc<F>>>;

fn by_name<F>(functions: Vec<Arc<F>>, names: fn(&F) -> (&str, &[String])) -> HashMap<String, Arc<F>> {
    let entries = functions.iter().flat_map(|function| {
        let (name, aliases) = names(function);
        aliases.iter().cloned().chain([name.to_owned()]).map(|name| (name, function.clone()))
    });
    entries.collect()
}

fn find<F>(all: &ByName<F>, name: &str) -> Result<Arc<F>> {
    all.get(name).cloned().ok_or_else(|| SqlError::internal(format!("the library has no function {name}")))
}

pub(crate) fn scalar(name: &str) -> Result<Arc<ScalarUDF>> {
    static ALL: ByName<ScalarUDF> = LazyLock::new(|| {
        let functions = SessionStateDefaults::default_scalar_functions().into_iter().map(Capped::around);
        by_name(functions.collect(), |it| (it.name(), it.aliases()))
    });
    find(&ALL, name)
}

pub(crate) fn aggregate(name: &str) -> Result<Arc<AggregateUDF>> {
    static ALL: ByName<AggregateUDF> =
        LazyLock::new(|| by_name(SessionStateDefaults::default_aggregate_functions(), |it| (it.name(), it.aliases())));
    find(&ALL, name)
}

pub(crate) fn window(name: &str) -> Result<Arc<WindowUDF>> {
    static ALL: ByName<WindowUDF> =
        LazyLock::new(|| by_name(SessionStateDefaults::default_window_functions(), |it| (it.name(), it.aliases())));
    find(&ALL, name)
}
