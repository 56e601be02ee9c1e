//! Postgres's templates for times and for numbers.

mod digits;
mod number_print;
mod number_read;
mod number_template;
mod print;
mod read;
mod resolve;
mod template;

pub(super) use digits::Number;
pub(super) use number_template::NumberTemplate;
pub(super) use resolve::Reading;
pub(super) use template::Template;
