//! Values of ARRAY, ROW and MAP: casting them, and reading them from text.

mod cast;
mod read;

pub(crate) use cast::cast;
pub use cast::loses_fraction;
pub(crate) use read::read;
pub use read::{array_items, quote_item};
