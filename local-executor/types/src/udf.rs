//! What all of Hopgate's own functions share as DataFusion UDFs.

use datafusion::logical_expr::{Expr, ScalarUDFImpl};

/// The function and its first argument, if `expr` is a call of `F`.
pub fn call_of<F: ScalarUDFImpl>(expr: &Expr) -> Option<(&F, &Expr)> {
    match expr {
        Expr::ScalarFunction(call) => Some((call.func.inner().downcast_ref()?, call.args.first()?)),
        _ => None,
    }
}

/// The parts of a `ScalarUDFImpl` that are the same for all of our internal functions.
#[macro_export]
macro_rules! any_arguments {
    () => {
        fn signature(&self) -> &datafusion::logical_expr::Signature {
            use datafusion::logical_expr::{Signature, Volatility};
            static ANY: std::sync::LazyLock<Signature> =
                std::sync::LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
            &ANY
        }
    };
}
