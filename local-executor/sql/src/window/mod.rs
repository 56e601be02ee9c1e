//! TUMBLE, HOP, CUMULATE and SESSION: their arithmetic, their logical nodes, their planning and their operator.

mod copies;
mod exec;
mod node;
mod session;
mod spec;

pub use copies::Copies;
pub(crate) use exec::{WindowExec, WindowPlanner};
pub use node::Window;
pub use session::Session;
pub use spec::WindowSpec;
