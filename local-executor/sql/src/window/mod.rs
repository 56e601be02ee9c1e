//! The batch operator of TUMBLE, HOP and CUMULATE, and the logical node of SESSION. The window arithmetic and the
//! `Window` node are in the `hopgate-exec` crate.

mod operator;
mod session;

pub(crate) use operator::{WindowExec, WindowPlanner};
pub use session::SessionWindow;
