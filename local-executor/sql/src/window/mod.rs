//! TUMBLE, HOP and CUMULATE: their arithmetic, their logical node, its planning and its operator.

mod copies;
mod exec;
mod node;
mod relation;
mod spec;

pub(crate) use copies::Copies;
pub(crate) use exec::WindowPlanner;
pub use node::Window;
pub(crate) use relation::WindowFunctions;
pub use spec::WindowSpec;
