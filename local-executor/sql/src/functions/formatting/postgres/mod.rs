//! Postgres's templates for times and for numbers.

mod digits;
mod number_print;
mod number_read;
mod number_template;
mod print;
mod read;
mod resolve;
mod template;

pub(crate) use digits::Number;
pub(crate) use number_template::NumberTemplate;
pub(crate) use resolve::ResolvedTime;
pub(crate) use template::TimeTemplate;
