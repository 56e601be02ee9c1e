//! TUMBLE, HOP, CUMULATE and SESSION: their arithmetic, their logical nodes, their planning and their operator.

mod operator;
mod session;

pub(crate) use operator::{WindowExec, WindowPlanner};
pub use session::SessionWindow;
